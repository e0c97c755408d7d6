"""`Dense` against NumPy's float32 `x @ w` on Gaussian data, one thread each: speed and relative error."""

from functools import partial

import numpy as np
from overheads import best_seconds
from threadpoolctl import threadpool_limits

import lowp


def main() -> None:
    lowp.set_num_threads(1)
    rng = np.random.default_rng(0)
    for m, k, n in (128, 384, 1536), (1024, 1024, 1024), (1, 4096, 4096):
        x, w = rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)
        dense = lowp.Dense(w)
        with threadpool_limits(1):
            ours, numpys = best_seconds(partial(dense, x), partial(np.matmul, x, w))
        error = np.linalg.norm(dense(x) - x @ w) / np.linalg.norm(x @ w)
        print(f"{f'{m}x{k}x{n}':16} {ours * 1e3:7.3f} ms, {numpys / ours:4.1f} times NumPy's speed, error {error:.2%}")


if __name__ == "__main__":
    main()
