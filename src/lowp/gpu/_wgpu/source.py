"""Puts a shader together from the files in shaders/, a few constants and a generated main function."""

from __future__ import annotations

import functools
from importlib.resources import files
from typing import NamedTuple

from lowp.gpu._tiles import Tile
from lowp.gpu._wgpu.kernels import Corrections, main_function


class Shader(NamedTuple):
    source: str
    bindings: tuple[str, ...]  # WebGPU's buffer binding type, for each slot


# For each width of a result in bits: the type of four of them, and how to make one from `x`, a word for each.
_PACKED_RESULTS = {
    8: ("u32", "dot(x & vec4(0xffu), vec4(1u, 0x100u, 0x10000u, 0x1000000u))"),
    16: ("vec2<u32>", "(x.xz & vec2(0xffffu)) | (x.yw << vec2(16u))"),
    32: ("vec4<u32>", "x"),
}


def _assemble(names: tuple[str, ...], *texts: str) -> Shader:
    folder = files("lowp.gpu._wgpu") / "shaders"
    parts = [(folder / f"{name}.wgsl").read_text("utf-8") for name in ("block", *names)]
    # The last binding is c, which may be a or b as well, or else the table, where overflow is reported.
    last = "read-only-storage" if "floats" in names else "storage"
    return Shader("\n".join([*parts, *texts]), ("uniform", "read-only-storage", "read-only-storage", "storage", last))


@functools.cache
def product_shader(
    tile: Tile,
    arithmetic: tuple[str, ...],
    corrections: Corrections,
    *,
    prepared: bool,
    aligned: bool,
    partial: bool,
    quad_width: int | None,
) -> Shader:
    """`aligned` promises that every row starts and ends on a quad. `partial` adds to totals and writes no result.

    With `quad_width`, results of that many bits are stored four at a time.
    """
    b_file = "b_prepared" if prepared else "b_floats" if "floats" in arithmetic else "b_bytes"
    texts = [f"const ALIGNED = {str(aligned).lower()};", f"const PARTIAL = {str(partial).lower()};"]
    if quad_width:
        kind, packing = _PACKED_RESULTS[quad_width]
        texts += [f"alias Results = {kind};", f"fn pack_results(x: vec4<u32>) -> Results {{ return {packing}; }}"]
    names = (*arithmetic, "a", b_file, "out_quads" if quad_width else "out_elements")
    return _assemble(names, *texts, main_function(tile, corrections))


@functools.cache
def finish_shader(tile: Tile, arithmetic: tuple[str, ...]) -> Shader:
    sizes = f"const TILE_ROWS = {tile.rows}u;", f"const TILE_COLUMNS = {tile.columns}u;"
    return _assemble((*arithmetic, "out_elements", "finish"), "const PARTIAL = false;", *sizes)
