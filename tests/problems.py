"""Random problems of each kind, run on lowp and compared with the oracle. Each takes a `Draw`."""

import block_problems
import numpy as np
import oracle
from draws import JUNK, with_strides

import lowp


def _compare(draw, run, expected, shape, dtype):
    """`run(out)` gives `expected()`, or both overflow; either way it writes to nothing but the result's elements."""
    out = None
    if draw.chance(0.5):
        blank = np.empty(shape, dtype.newbyteorder() if draw.chance(0.05) else dtype)
        blank.reshape(-1).view(np.uint8)[:] = JUNK
        out, memory = with_strides(blank, draw.strides(blank, may_repeat=False), draw.allocate)
    try:
        wanted = expected()
    except OverflowError:
        assert _overflows(run, out), "a sum does not fit, but there was no OverflowError"
    else:
        found = run(out)
        oracle.assert_same(found, wanted)
        if out is not None:
            assert found is out
            out[...] = blank
    assert out is None or (memory == JUNK).all(), "bytes that are no part of a result were written"


def _overflows(run, out):
    try:
        run(out)
    except OverflowError:
        return True
    return False


def _some_of(draw, batch):
    """A shape that broadcasts to `batch`."""
    return tuple(1 if draw.chance(0.25) else length for length in batch[draw.choice((0, 0, 1, 2)) :])


def _batch(draw, sizes):
    return tuple(draw.size(3) for _ in range(draw.randint(1, 3))) if not sizes and draw.chance(0.25) else ()


def _operands(draw, sizes, batch):
    m, k, n = sizes
    a = draw.activations((*_some_of(draw, batch), m, k))
    b = draw.operand((*_some_of(draw, batch), k, n))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    row_shapes = (m,), (*_some_of(draw, batch), m, 1), (*batch, 1, 1)
    terms = {
        "a_zero_point": draw.zero_point(a.dtype, row_shapes),
        "b_zero_point": draw.zero_point(b.dtype, ((n,), (*_some_of(draw, batch), 1, n), (*batch, 1, 1))),
        "bias": draw.bias(n, a.dtype),
    }
    acc = oracle.sums(a, b, **terms)
    return a, b, terms, acc, draw.stage(acc, row_shapes)


def _sizes(draw):
    """One size may pass two tiles by far, while the others keep the problem quick."""
    most = [14, 40, 40]
    most[draw.randrange(3)] *= 5
    most[draw.randrange(3)] *= 2
    return [draw.size(size) for size in most]


def product(draw, sizes=None, prepared=None, batch=None):
    """`matmul`, or a prepared layer; of any shapes, unless `sizes` gives (M, K, N)."""
    a, b, terms, acc, stage = _operands(draw, sizes or _sizes(draw), batch or _batch(draw, sizes))
    prepared = draw.chance(0.4) if prepared is None else prepared
    prepared = prepared and b.ndim == 2 and np.ndim(terms["b_zero_point"]) < 3
    imagined = ()
    if a.shape[:-1] == (1,) and draw.chance(0.5):
        a, imagined = a[0], (-2,)
    if b.shape[1:] == (1,) and not prepared and draw.chance(0.5):
        b, imagined = b[:, 0], (*imagined, -1)

    def run(out):
        if prepared:
            return lowp.prepare(b, **terms, output=stage)(a, out=out)
        return lowp.matmul(a, b, **terms, output=stage, out=out)

    _compare(draw, run, lambda: oracle.staged(acc, stage).squeeze(imagined), acc.squeeze(imagined).shape, stage.dtype)


def many_small(draw):
    product(
        draw,
        (draw.randint(1, 4), draw.size(20), draw.randint(1, 4)),
        False,
        (draw.randint(1, 2), draw.randint(16, 150)),
    )


def by_vectors(draw):
    product(draw, (1 + draw.size(150), draw.size(150), 1), False, draw.choice(((), (1,), (5,), (2, 3))))


def steps(draw, sizes=None):
    """`row_sums`, `column_sums` and `requantize`, around a raw product from elsewhere."""
    a, b, terms, acc, stage = _operands(draw, sizes or _sizes(draw), _batch(draw, sizes))
    dtype = draw.choice((np.int32, np.int64))
    sums = {"row_sums": lowp.row_sums(a, dtype=dtype), "column_sums": lowp.column_sums(b, dtype=dtype)}
    oracle.assert_same(sums["row_sums"], a.sum(-1, dtype))
    oracle.assert_same(sums["column_sums"], b.sum(-2, dtype))
    raw = oracle.sums(a, b)
    if a.itemsize == 1:
        raw = raw.astype(draw.choice((np.int32, np.int64, np.uint32 if raw.min(initial=0) >= 0 else np.int32)))
    raw, _ = with_strides(raw, draw.strides(raw, may_repeat=False), draw.allocate)

    def run(out):
        return lowp.requantize(raw, stage, **terms, **sums, depth=a.shape[-1], out=out)

    _compare(draw, run, lambda: oracle.staged(acc, stage), acc.shape, stage.dtype)


def _geometry(draw):
    """A window, its options, and an image size that it fits."""
    window = draw.choice(((1, 1), (3, 3), (draw.randint(1, 5), draw.randint(1, 5))))
    stride, dilation = ((draw.choice((1, 1, 1, 2, 3)), draw.choice((1, 1, 1, 2, 3))) for _ in range(2))
    (top, bottom), (left, right) = sides = tuple((draw.randint(0, 3), draw.randint(0, 3)) for _ in range(2))
    padding, added = draw.choice(
        (
            ("valid", (0, 0)),
            ("same", (99, 99)),
            (top, (2 * top, 2 * top)),
            ((top, left), (2 * top, 2 * left)),
            (sides, (top + bottom, left + right)),
        )
    )
    least = [max((size - 1) * step + 1 - more, 1) for size, step, more in zip(window, dilation, added, strict=True)]
    image = least[0] + draw.size(6), least[1] + draw.size(20)
    return window, image, {"stride": stride, "dilation": dilation, "padding": padding}


def convolution(draw, channels=None):
    """`channels` are the groups, and each one's inputs and outputs."""
    groups, inputs, outputs = channels or draw.choice(
        ((1, draw.size(20), draw.size(70)), (draw.choice((2, 3, 4, 12)), draw.size(9), draw.size(20)))
    )
    window, image, options = _geometry(draw)
    x = draw.activations((draw.size(2), *image, groups * inputs))
    _convolve(draw, x, draw.operand((groups * outputs, *window, inputs)), options | {"groups": groups})


def winograd(draw, outputs=None):
    """What may suit Winograd's algorithm."""
    channels, (top, bottom, left, right) = 32 + draw.size(40), (draw.randint(0, 2) for _ in range(4))
    image = max(3 - top - bottom, 1) + draw.size(9), max(3 - left - right, 1) + draw.size(9)
    whole = draw.eight_bit((draw.randint(1, 2), *image, channels + draw.choice((0, 0, 5))))[..., :channels]
    x, _ = with_strides(whole, whole.strides, draw.allocate)
    w = draw.operand((outputs or 1 + draw.size(80), 3, 3, channels))
    _convolve(draw, x, w, {"padding": ((top, bottom), (left, right))})


def _convolve(draw, x, w, options):
    n = len(w)
    options |= {"bias": draw.bias(n, x.dtype)}
    options |= {"x_zero_point": draw.zero_point(x.dtype), "w_zero_point": draw.zero_point(w.dtype, [(n,)])}
    acc = oracle.conv2d(x, w, **options, output=lowp.Accumulator(np.int64))
    stage, prepared = draw.stage(acc), draw.chance(0.8)

    def run(out):
        if prepared:
            return lowp.prepare_conv2d(w, **options, output=stage)(x, out)
        return lowp.conv2d(x, w, **options, output=stage, out=out)

    _compare(draw, run, lambda: oracle.staged(acc, stage), acc.shape, stage.dtype)


def depthwise(draw):
    convolution(draw, (2 + draw.size(70), 1, draw.choice((1, 1, 2, 3))))


def dense(draw, sizes=None):
    m, k, n = sizes or _sizes(draw)
    rows = (m,) if sizes else draw.choice(((m,), (m,), (), (draw.size(3), m)))
    dtype = draw.choice((np.float16, np.float32, np.float64))
    # Rows differ in size, and some hold one sign alone.
    x = (draw.fractions((*rows, k)) - draw.integers(0, 4, (*rows, 1)) / 4) * 2.0 ** draw.integers(-22, 14, (*rows, 1))
    if x.size and draw.chance(0.2):
        x.flat[draw.randrange(x.size)] = draw.choice((np.nan, np.inf, -np.inf))
    x, w = draw.laid_out(x.astype(dtype)), draw.laid_out((draw.fractions((k, n)) - 0.5).astype(dtype))
    bias = draw.laid_out(draw.fractions((n,))) if draw.chance(0.5) else None
    oracle.assert_same(lowp.Dense(w, bias)(x), oracle.dense(x, w, bias))


KINDS = (product, many_small, by_vectors, steps, convolution, winograd, depthwise, dense, block_problems.block_dense)
