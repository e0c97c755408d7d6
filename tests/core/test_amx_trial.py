"""By default AMX runs only where it has passed its trial, and the system is asked for it only then."""

import dataclasses
import json

import isa_models
import numpy as np
import oracle
import pytest
from draws import Draw

import lowp
from lowp._cpu import host, kernels, trial
from lowp._cpu.ops.product.lower import Product

pytestmark = pytest.mark.skipif(host.architecture() != "x86_64", reason="models x86's instructions")
B = Draw(0).eight_bit((300, 100), np.int8)


@pytest.fixture
def amx(monkeypatch):
    """A CPU with AMX. It lists the system's requests, the trial's timings, and each product's microkernel."""
    model, (real,) = isa_models.model_of(kernels.TABLE[0], host.features() - {"amx-tile"}), kernels.TABLE[:1]
    kernel = dataclasses.replace(model, name="amx", fallback=isa_models.model_of(real.fallback, host.features()))
    seen, dispatch = {"asked": [], "timed": [], "ran": []}, Product.dispatch

    def wins(kernel, shape):
        seen["timed"].append(shape)
        return shape[0] >= 16

    def note(product, *arguments, **options):
        seen["ran"].append(type(product._micro).__name__)
        return dispatch(product, *arguments, **options)

    monkeypatch.delenv("LOWP_KERNEL", raising=False)
    monkeypatch.setattr(kernels, "usable", lambda: {"amx": kernel, "portable": kernels.TABLE[-1]})
    monkeypatch.setattr(kernels, "best", lambda: kernel)
    monkeypatch.setattr(host, "request_amx", lambda: seen["asked"].append(1) or not seen.get("refused"))
    monkeypatch.setattr(Product, "dispatch", note)
    monkeypatch.setattr(trial.cache_key, "key", lambda *recipe: "trial" if recipe[0] == "_verdict" else None)
    stored = seen["stored"] = {}
    monkeypatch.setattr(trial.disk, "read", stored.get)
    monkeypatch.setattr(trial.disk, "write", stored.__setitem__)
    seen["real_wins"] = trial._wins
    monkeypatch.setattr(trial, "_wins", wins)
    return seen


def microkernel_for(amx, rows, layer=None):
    a = Draw(rows).eight_bit((rows, 300))
    oracle.assert_same((layer or lowp.prepare(B))(a), oracle.matmul(a, B))
    return amx["ran"][-1]


def test_small_products_and_explain_never_ask_for_it(amx):
    assert lowp.kernels()[0] == lowp.explain(lowp.Spec((999, 300), np.uint8), B).kernel == "amx"
    assert microkernel_for(amx, 3) == "BesideTiles"
    assert not amx["asked"]


def test_one_layer_uses_it_for_the_shapes_where_it_won_and_the_verdict_is_remembered(amx):
    layer = lowp.prepare(B)
    assert [microkernel_for(amx, rows, layer) for rows in (70, 8, 16)] == [
        "TileRegisters",
        "BesideTiles",
        "TileRegisters",
    ]
    assert len(amx["timed"]) == 9
    trial._verdict.cache_clear()  # as in a new process
    assert microkernel_for(amx, 40) == "TileRegisters"
    assert len(amx["timed"]) == 9


def test_a_wrong_answer_rules_it_out(amx, monkeypatch):
    product = trial._product

    def faulty(*arguments):
        run, a, b = product(*arguments)
        return lambda: run() ^ 1, a, b

    monkeypatch.setattr(trial, "_product", faulty)
    with pytest.warns(UserWarning, match="wrong answer"):
        assert microkernel_for(amx, 70) == "BesideTiles"
    assert json.loads(amx["stored"]["trial"]) == []


def test_a_refusal_is_no_verdict_and_is_an_error_only_if_it_was_named(amx):
    amx["refused"] = True
    assert microkernel_for(amx, 70) == "BesideTiles"
    assert not amx["stored"]
    with pytest.raises(ValueError, match="refuses this process"):
        lowp.prepare(B, kernel="amx")


def test_a_named_kernel_runs_every_shape_untried(amx):
    assert microkernel_for(amx, 1, lowp.prepare(B, kernel="amx")) == "TileRegisters"
    assert not amx["timed"]


@pytest.mark.parametrize(("seconds", "wins"), [(0.8, True), (0.95, False)])
def test_it_must_be_clearly_quicker(amx, monkeypatch, seconds, wins):
    times = iter([seconds, 1] * 99)
    monkeypatch.setattr(trial, "_seconds", lambda run: run() is not None and next(times))
    assert amx["real_wins"](kernels.best(), (16, 64, 64)) == wins
