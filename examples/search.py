"""Exact top-k search by dot product, over int8 embeddings in a memory-mapped .npy file.

    python examples/search.py corpus.npy queries.npy -k 5
    python examples/search.py corpus.npy queries.npy --scheduler tcp://127.0.0.1:8786

Both files hold one embedding per row. To make one from floats, with a single scale so that scores compare:

    np.save("corpus.npy", lowp.quantize(embeddings).values)

On a dask.distributed cluster, every worker needs lowp, and the corpus at the same path.
"""

import argparse
import contextlib
import sys
import uuid
from pathlib import Path

import numpy as np
from distributed import Client, WorkerPlugin, as_completed, get_worker
from tqdm import tqdm

import lowp

SCORES_PER_CHUNK = 2**22


def open_embeddings(path):
    try:
        embeddings = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"{path} must be a whole .npy file, as numpy.save writes it ({error})") from error
    if embeddings.dtype != np.int8 or embeddings.ndim != 2:
        raise ValueError(
            f"{path} must hold int8 of shape (rows, dimensions), not {embeddings.dtype} of shape {embeddings.shape}; "
            "lowp.quantize(floats).values makes int8"
        )
    return embeddings


def best(rows, scores, k):
    """Each query's k highest scores. Ties go to the lowest row, so the order of the chunks cannot matter."""
    order = np.lexsort((rows, -scores))[:, :k]
    return np.take_along_axis(rows, order, 1), np.take_along_axis(scores, order, 1)


def search_chunk(chunk, corpus_path, layer, k):
    scores = layer(open_embeddings(corpus_path)[chunk.start : chunk.stop]).T
    # Distinct keys let a partition, much quicker than a sort, break ties as `best` does.
    keys = np.arange(len(chunk)) - scores * len(chunk)
    top = np.argpartition(keys, min(k, len(chunk)) - 1)[:, :k]
    return top + chunk.start, np.take_along_axis(scores, top, 1)


class Queries(WorkerPlugin):
    """Carries the layer to each worker once, late joiners included. It is packed there, for that worker's CPU."""

    def __init__(self, layer):
        self.layer = layer


def search_chunk_on_worker(chunk, corpus_path, plugin_name, k):
    return search_chunk(chunk, corpus_path, get_worker().plugins[plugin_name].layer, k)


def search_chunks_on_cluster(client, chunks, corpus_path, layer, k):
    name = f"lowp-queries-{uuid.uuid4()}"
    client.register_plugin(Queries(layer), name=name)
    try:
        # Only as_completed holds the futures, so the cluster frees each result once it is merged.
        arguments = {"corpus_path": corpus_path, "plugin_name": name, "k": k}
        for future in as_completed(client.map(search_chunk_on_worker, chunks, **arguments)):
            yield future.result()
    finally:
        client.unregister_worker_plugin(name)


def search(corpus_path, queries, k, *, client=None, chunk_rows=None):
    """The rows of the corpus that best match each query, and their scores: both (queries, k), best first."""
    corpus_path = Path(corpus_path).absolute()
    count, dimensions = open_embeddings(corpus_path).shape
    if queries.shape[1] != dimensions:
        raise ValueError(f"queries must have the corpus's {dimensions} dimensions, not {queries.shape[1]}")
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    layer = lowp.prepare(queries.T, output=lowp.Accumulator(np.int64))
    step = chunk_rows or max(SCORES_PER_CHUNK // max(len(queries), dimensions // 16, 1), 1)
    chunks = [range(start, min(start + step, count)) for start in range(0, count, step)]
    if client is None:
        found = (search_chunk(chunk, corpus_path, layer, k) for chunk in chunks)
    else:
        found = search_chunks_on_cluster(client, chunks, corpus_path, layer, k)
    rows = scores = np.empty((len(queries), 0), np.int64)
    for more_rows, more_scores in tqdm(found, total=len(chunks), unit="chunk"):
        rows, scores = best(np.hstack([rows, more_rows]), np.hstack([scores, more_scores]), k)
    return rows, scores


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", help="int8 .npy, (rows, dimensions); it may be larger than memory")
    parser.add_argument("queries", help="int8 .npy, (queries, dimensions)")
    parser.add_argument("-k", type=int, default=10, help="matches per query (default: 10)")
    parser.add_argument("--scheduler", help="the address of a dask.distributed scheduler (default: this process)")
    args = parser.parse_args()
    try:
        queries = open_embeddings(args.queries)
        with Client(args.scheduler) if args.scheduler else contextlib.nullcontext() as client:
            rows, scores = search(args.corpus, queries, args.k, client=client)
    except (OSError, ValueError) as error:
        sys.exit(f"search.py: {error}")
    print("query,rank,row,score")
    for query, rank in np.ndindex(rows.shape):
        print(query, rank + 1, rows[query, rank], scores[query, rank], sep=",")


if __name__ == "__main__":
    main()
