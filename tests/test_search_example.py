"""examples/search.py, in one process and on a cluster of two."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

distributed = pytest.importorskip("distributed")

SCRIPT = str(Path(__file__).parents[1] / "examples" / "search.py")
RANDOM = np.random.default_rng(0)
# Rows repeat, so that ties fall in different chunks.
CORPUS = RANDOM.integers(-128, 128, (40, 24), np.int8)[RANDOM.integers(0, 40, 300)]
QUERIES = RANDOM.integers(-128, 128, (5, 24), np.int8)
search = runpy.run_path(SCRIPT)["search"]


def expected(k):
    scores = QUERIES.astype(np.int64) @ CORPUS.T.astype(np.int64)
    rows = np.argsort(-scores, kind="stable")[:, :k]
    return rows, np.take_along_axis(scores, rows, 1)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my embeddings")
    np.save(folder / "corpus.npy", CORPUS)
    np.save(folder / "queries.npy", QUERIES)
    return folder / "corpus.npy", folder / "queries.npy"


@pytest.fixture(scope="module")
def client():
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, distributed.Client(cluster) as client:
        yield client


@settings(max_examples=20)
@given(k=st.integers(1, 310), chunk_rows=st.integers(5, 310))
def test_any_chunks_give_numpys_matches(files, k, chunk_rows):
    np.testing.assert_array_equal(search(files[0], QUERIES, k, chunk_rows=chunk_rows), expected(k))


def test_a_cluster_gives_the_same_bits_and_each_worker_gets_the_layer_once(files, client):
    def count_arrivals(dask_worker):
        from lowp._layer import Layer

        def counting(self, *args, build=Layer.__init__, **kwargs):
            dask_worker.arrivals += 1
            build(self, *args, **kwargs)

        Layer.__init__, dask_worker.arrivals = counting, 0

    client.run(count_arrivals)
    np.testing.assert_array_equal(search(files[0], QUERIES, 12, client=client, chunk_rows=10), expected(12))
    assert list(client.run(lambda dask_worker: dask_worker.arrivals).values()) == [1, 1]
    assert "lowp-queries" not in str(client.run(lambda dask_worker: list(dask_worker.plugins)))


def test_the_script_reaches_a_cluster_by_its_address(files, client):
    command = [sys.executable, SCRIPT, *files, "-k", "3", "--scheduler", client.scheduler.address]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    table = np.loadtxt(result.stdout.splitlines(), np.int64, delimiter=",", skiprows=1)
    np.testing.assert_array_equal(table[:, 2:].T.reshape(2, 5, 3), expected(3))
    assert "100%" in result.stderr


def test_unsuitable_files_are_refused(files, tmp_path):
    np.save(tmp_path / "floats.npy", CORPUS / 2)
    with pytest.raises(ValueError, match="must hold int8"):
        search(tmp_path / "floats.npy", QUERIES, 3)
    with pytest.raises(ValueError, match="24 dimensions, not 5"):
        search(files[0], QUERIES[:, :5], 3)
