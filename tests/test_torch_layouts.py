"""An exported program holds packed weights, which every later release must read on any CPU."""

import json

import numpy as np
import pytest
from draws import Draw

pytest.importorskip("torch")

from lowp.torch import _layouts
from lowp.torch._engines import Engine, Form, unpack
from lowp.torch._scheme import Codes, Scheme

# As programs that name no layout hold them: a strip's columns, a panel's strips, and the depth's group, step and unit.
RELEASED = {
    "amx": (16, 4, 4, 4, 64),
    "avx512_vnni": (16, 4, 4, 4, 4),
    "avx_vnni": (8, 2, 4, 4, 4),
    "avx512bw": (16, 4, 4, 4, 4),
    "avx2": (8, 8, 4, 4, 4),
    "neon_i8mm": (8, 2, 8, 8, 8),
    "neon_dot": (8, 2, 4, 8, 8),
    "neon": (16, 1, 1, 8, 8),
    "portable": (4, 2, 4, 4, 4),
}


def packed(matrix, columns, strips, group, step, unit, whole_strips=False):
    """One slice of (K, N), with junk for its column sums."""
    matrix = np.pad(matrix, [(0, -len(matrix) % unit), (0, -matrix.shape[1] % columns)])
    panels = []
    for first in range(0, matrix.shape[1], strips * columns):
        panel = matrix[:, first : first + strips * columns]
        count = panel.shape[1] // columns
        values = panel.reshape(-1, step // group, group, count, columns)
        values = values.transpose((3, 0, 1, 4, 2) if whole_strips else (0, 3, 1, 4, 2)).ravel()
        panels += [np.full(64 * count, 99), values, np.zeros(-(len(matrix) * columns) % 64 * count)]
    return np.concatenate(panels).astype(np.int8)


def stored_form(shape, kernel, *later_fields, scheme=(8, None), version="0.1.0"):
    return json.dumps([shape, scheme, False, None, 1, kernel, "float32", version, *later_fields])


def read(text, data):
    form = Form.parse(text)
    return unpack(form, data, np.ones(form.shape[0], np.float32)).codes


@pytest.mark.parametrize("name", RELEASED)
def test_a_program_that_names_only_its_kernel_is_read(name):
    codes = Draw(0).eight_bit((150, 70), np.int8)
    np.testing.assert_array_equal(read(stored_form(codes.shape, name), packed(codes.T, *RELEASED[name])), codes)
    blocks = Form.parse(stored_form(codes.shape, name, scheme=(4, 32))).layout
    assert _layouts.block_layout(_layouts.microkernel_with(blocks).isa) == blocks


def test_the_layout_decides_and_not_the_kernel_or_the_version():
    codes = Draw(0).eight_bit((150, 70), np.int8)
    text = stored_form(codes.shape, "another", "strips of 4x16 columns, depths 4/4/64", version="9")
    np.testing.assert_array_equal(read(text, packed(codes.T, *RELEASED["amx"], whole_strips=True)), codes)


@pytest.mark.parametrize("k", [70, 8300])
def test_a_new_program_names_its_layout(kernel, k):
    codes = Draw(k).eight_bit((70, k), np.int8)
    engine = Engine(Form(codes.shape, Scheme(), False), Codes(codes, np.ones(70, np.float32), None))
    np.testing.assert_array_equal(read(json.dumps(engine.form._replace(kernel="another")), engine.data), codes)


@pytest.mark.parametrize("later_fields", [["a new layout"], ["steps of 4x16 columns, depths 4/4/4", "a new field"]])
def test_a_later_releases_program_is_refused(later_fields):
    with pytest.raises(RuntimeError, match="upgrade lowp"):
        read(stored_form((1, 1), "amx", *later_fields), np.zeros(128, np.int8))
