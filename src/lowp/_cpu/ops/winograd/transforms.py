"""The three transforms along one axis. Each works on generated vectors and on NumPy arrays alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

SIDE = 6  # of a patch's inputs
OUTPUT_SIDE = 4
POSITIONS = SIDE * SIDE
# The most that a transform both ways can multiply a magnitude by.
INPUT_GROWTH = 100
WEIGHT_GROWTH = 144
# Sums come out 576 times too large, which is 9 << 6.
INVERSE_OF_9 = 0x38E38E39  # modulo 2**32
SPARE_BITS = 6
LIMITS = -(2**25), 2**25 - 1  # of a slice's sums


def of_weights(g: Sequence[Any]) -> list[Any]:
    ends, heavy_ends = g[0] + g[2], g[0] + 4 * g[2]
    return [6 * g[0], -4 * (ends + g[1]), -4 * (ends - g[1]), heavy_ends + 2 * g[1], heavy_ends - 2 * g[1], 6 * g[2]]


def of_inputs(d: Sequence[Any]) -> list[Any]:
    even, odd = d[4] - d[2], d[3] - d[1]
    far_even = d[4] - (d[2] << 2)
    far_odd = d[3] - (d[1] << 2)
    twice_odd = odd + odd
    first, last = ((d[0] - d[2]) << 2) + even, d[5] - d[3] - (odd << 2)
    return [first, far_even + far_odd, far_even - far_odd, even + twice_odd, even - twice_odd, last]


def of_sums(m: Sequence[Any]) -> list[Any]:
    """The last of `m` counts four times, as `of_weights` scales it by 6 where the others have 24."""
    near_sum = m[1] + m[2]
    near_difference = m[1] - m[2]
    far_sum = m[3] + m[4]
    far_difference = m[3] - m[4]
    twice = far_difference + far_difference
    return [
        m[0] + near_sum + far_sum,
        near_difference + twice,
        near_sum + (far_sum << 2),
        near_difference + ((twice + m[5]) << 2),
    ]


def both_ways(
    transform: Callable[[Sequence[Any]], list[Any]], column: Callable[[int], Sequence[Any]], side: int
) -> Any:
    """Down each of `side` columns, then along each row of the result. Rows are made only as they are asked for."""
    columns = [transform(column(index)) for index in range(side)]
    return (transform(row) for row in zip(*columns, strict=True))
