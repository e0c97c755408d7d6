"""What the definition of attention and its native code agree on."""

from __future__ import annotations

import math
from enum import IntEnum

# exp(x) = 2**n * exp(r), as every function of the graph computes it.
ROUNDER = 1.5 * 2**23  # adding this to a float under 2**22 rounds it to even, and leaves the integer in the low bits
LN2_HIGH = 0.693359375
LN2_LOW = math.log(2) - LN2_HIGH
EXP_TERMS = (1.0, 0.9999997, 0.49999148, 0.16667637, 0.041898098, 0.008290283)  # from the constant term up
LEAST_EXPONENT = -88.0  # there, 2**n has the bits of 0


class Zeroed(IntEnum):
    """The queries whose result is 0, where softmax's formula would give NaN. Each kind includes those before it."""

    WITHOUT_KEYS = 0
    MASKED = 1  # all of their scores are -inf
    UNDEFINED = 2  # a score is NaN or +inf
