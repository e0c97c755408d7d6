"""Random block weights, and random products on them that are compared with the NumPy reference."""

import numpy as np
import oracle

import lowp
from lowp._blocks.gguf import KINDS
from lowp._graph.block_reference import block_product

# Where each GGUF type keeps float16 values, which must be finite.
_FLOAT16_AT = {"Q6_K": [208], "MXFP4": []} | {name: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")}
# Bits, block size, the scales' dtype, and whether there are offsets.
PLAIN_FORMS = [
    (2, 16, "f4", True),
    (3, 48, "f2", False),
    (4, 128, "f4", False),
    (7, 352, "f2", True),
    (8, 64, "f2", True),
]
FORMS = [*KINDS, *PLAIN_FORMS]


def gguf_bytes(draw, name, k, n):
    kind = KINDS[name]
    blocks = draw.integers(0, 255, (n, k // kind.values, kind.nbytes)).astype(np.uint8)
    for at in _FLOAT16_AT.get(name, [0]):
        shape = (*blocks.shape[:2], 1)
        values = (draw.fractions(shape) - 0.5) * 2.0 ** draw.integers(-16, 0, shape)
        blocks[..., at : at + 2] = values.astype("<f2").view(np.uint8)
    if name == "MXFP4":
        blocks[..., 0] = draw.integers(110, 130, blocks.shape[:2])
    return blocks.reshape(n, k // kind.values * kind.nbytes)


def plain_parts(draw, form, k, n):
    bits, block_size, dtype, has_offset = form
    low = draw.choice((0, -(2 ** (bits - 1))))
    codes = draw.integers(low, low + 2**bits - 1, (k, n))
    scale, offset = ((draw.fractions((-(-k // block_size), n)) - 0.5).astype(dtype) for _ in range(2))
    return {"codes": codes, "scale": scale, "offset": offset if has_offset else None, "block_size": block_size}


def weights(draw, form, k, n):
    """K is rounded up to what the form allows."""
    if form not in KINDS:
        return lowp.BlockWeights(**plain_parts(draw, form, k, n))
    k += -k % KINDS[form].values
    return lowp.BlockWeights.from_gguf(gguf_bytes(draw, form, k, n), form, shape=(n, k))


def block_dense(draw, form=None, sizes=None, dtype=None):
    """With no `form`, it is one of a few, since each has code of its own to compile."""
    m, k, n = sizes or (draw.choice((0, 1, 1, 1, 12)), draw.size(300), draw.size(140))
    w = weights(draw, form or draw.choice(("Q4_0", PLAIN_FORMS[0])), k, n)
    rows = (m,) if m != 12 else draw.choice(((m,), (3, 4)))
    x = (draw.fractions((*rows, w.shape[0])) - 0.5) * 2.0 ** draw.integers(-22, 14, (*rows, 1))
    if x.size and m > 1 and draw.chance(0.5):
        x.flat[draw.randrange(x.size)] = draw.choice((np.nan, np.inf, -np.inf))
    x = draw.laid_out(x.astype(dtype or draw.choice((np.float16, np.float32, np.float64))))
    bias = draw.fractions((n,)).astype(np.float32) if draw.chance(0.5) else None
    oracle.assert_same(lowp.Dense(w, bias)(x), block_product(x, w._arrays, bias))


def extreme_codes(bits):
    """The largest products of each sign, which a sum in 16 bits could not hold."""
    for low in (0, -(2 ** (bits - 1))):
        codes = np.array([[low, low + 2**bits - 1]]).repeat(64, axis=0)
        layer = lowp.Dense(lowp.BlockWeights(codes, np.ones((2, 2)), block_size=32))
        for value in (127, -127):
            oracle.assert_same(layer(np.full(64, value, np.float32)), np.float32(64 * value * codes[0]))
