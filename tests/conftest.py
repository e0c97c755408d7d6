import os
import tempfile
import weakref

import isa_models
import pytest
from hypothesis import HealthCheck, settings

import lowp
from lowp import _store
from lowp._cpu import host
from lowp._cpu.journal import Journal
from lowp._cpu.runtime import threads

pytest.register_assert_rewrite("oracle", "problems")
_OTHER_KERNELS = set(isa_models.testable()) - {lowp.kernels()[0]}

# Seeded, and with no deadline: the first example of a test may compile a kernel.
settings.register_profile(
    "lowp", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("lowp")


def pytest_configure(config):
    """Each run compiles into an empty cache of its own, which its workers and child processes share."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="lowp-kernels-")
        config.add_cleanup(folder.cleanup)
        os.environ["LOWP_CACHE_DIR"] = folder.name


def pytest_itemcollected(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if any(isinstance(value, str) and value in _OTHER_KERNELS for value in values):
        item.add_marker("other_cpus")


@pytest.fixture(params=list(isa_models.testable()))
def kernel(request, monkeypatch):
    """Runs the test once with each instruction set as the default, and gives its name."""
    isa_models.select(request.param, monkeypatch)
    return request.param


@pytest.fixture
def no_stored_plans(monkeypatch):
    """Sessions find nothing that other tests have planned or packed."""
    monkeypatch.setattr(Journal, "read", lambda self: [])
    monkeypatch.setattr(_store, "_arrays", weakref.WeakValueDictionary())


@pytest.fixture
def machine(monkeypatch):
    """`machine(cores, l2_bytes)` makes lowp plan for another machine, and use all of its cores."""

    def pretend(cores, l2_bytes=1 << 20):
        monkeypatch.setattr(host, "usable_cores", lambda: cores)
        monkeypatch.setattr(host, "l2_bytes", lambda: l2_bytes)
        lowp.set_num_threads(cores)

    monkeypatch.setattr(threads, "_chosen", threads._chosen)
    yield pretend
    threads._cores.cache_clear()
    threads.settings.value += 1
