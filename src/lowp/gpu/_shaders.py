"""Puts a shader together from the files in shaders/ and a few constants."""

from __future__ import annotations

import functools
from importlib.resources import files
from typing import NamedTuple

from lowp.gpu._tiles import Tile


class Shader(NamedTuple):
    source: str
    bindings: tuple[str, ...]  # WebGPU's buffer binding type, for each slot


def _assemble(tile: Tile, arithmetic: tuple[str, ...], kernel: tuple[str, ...], **flags: bool) -> Shader:
    # `const` and not `override`: the sizes of arrays and other constants are derived from these.
    sizes = {
        "THREADS_DOWN": tile.threads_down,
        "THREADS_ACROSS": tile.threads_across,
        "TILE_ROWS": tile.rows,
        "TILE_DEPTH": tile.depth,
        "TILE_COLUMNS": tile.columns,
    }
    parts = [f"const {name} = {size}u;" for name, size in sizes.items()]
    parts += [f"const {name} = {str(flag).lower()};" for name, flag in flags.items()]
    folder = files("lowp.gpu") / "shaders"
    parts += [(folder / f"{name}.wgsl").read_text("utf-8") for name in ("block", *arithmetic, *kernel)]
    # The last binding is c, which may be a or b as well, or else the table, where overflow is reported.
    last = "read-only-storage" if "floats" in arithmetic else "storage"
    return Shader("\n".join(parts), ("uniform", "read-only-storage", "read-only-storage", "storage", last))


@functools.cache
def product_shader(tile: Tile, arithmetic: tuple[str, ...], *, panels: bool, aligned: bool, partial: bool) -> Shader:
    """`aligned` promises that every row starts and ends on a quad. `partial` adds to totals and writes no result."""
    kernel = ("product", "b_panels" if panels else "b_rows", tile.kernel)
    return _assemble(tile, arithmetic, kernel, ALIGNED=aligned, PARTIAL=partial)


@functools.cache
def finish_shader(tile: Tile, arithmetic: tuple[str, ...]) -> Shader:
    return _assemble(tile, arithmetic, ("finish",))
