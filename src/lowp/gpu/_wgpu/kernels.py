"""Writes the main function of each product shader. The rest of a shader is in shaders/.

These are written out in Python because a GPU's compiler keeps only named values in registers: leaving the loop over a
slice to it cost 35% on an H100.

In the text, `s` names a thread's sums, `r` the sums of A's rows, `c` those of B's columns, `w` a quad of B, and `a` or
`t` a quad of A, as it is or transposed.
"""

from __future__ import annotations

from typing import NamedTuple

from lowp.gpu._tiles import LANES_ACROSS, FewRows, Tile, Tiled

_MAIN = "fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {"
_BARRIER = "workgroupBarrier();"


class Corrections(NamedTuple):
    """Which sums of an 8-bit operand a kernel works out, for the other operand's zero point."""

    row_sums: bool = False
    column_sums: bool = False


def _copy_a(tile: Tiled) -> tuple[list[str], list[str], list[str]]:
    """The lines that set up, fetch and keep a thread's share of A's slice."""
    setup = []
    fetch = []
    keep = []
    for copy in range(tile.a_copies):
        index = f"(thread + {copy * tile.threads}u)"
        line, quad = f"{index} / {tile.quads_deep}u", f"{index} % {tile.quads_deep}u"
        names = [f"a{copy}_{row}" for row in range(tile.rows_together)]
        for row, name in enumerate(names):
            setup.append(f"let {name}_at = a_start(group.z, top + {line} * {tile.rows_together}u + {row}u);")
            setup.append(f"var {name}: Stored;")
            fetch.append(f"{name} = fetch_a({name}_at, next + {quad} * 4u * STEP);")
        target = f"{quad} * {tile.a_pitch}u + {line}"
        if tile.transposed:
            for step in range(4):
                column = ", ".join(f"decode_a({name})[{step}]" for name in names)
                keep.append(f"a_slice[{target} + {step * tile.rows // 4}u] = Quad({column});")
        else:
            keep.append(f"a_slice[{target}] = decode_a({names[0]});")
    return setup, fetch, keep


def _copy_b(tile: Tiled) -> tuple[list[str], list[str], list[str]]:
    """The lines that set up, fetch and keep a thread's share of B's slice."""
    setup = [f"let b_at = b_start(group.z, left + thread % {tile.quads_across}u * 4u);"]
    fetch, keep = [], []
    for copy in range(tile.b_copies):
        index = f"(thread + {copy * tile.threads}u)"
        setup.append(f"var b{copy}: Stored;")
        fetch.append(f"b{copy} = fetch_b(b_at, next + {index} / {tile.quads_across}u * STEP);")
        keep.append(f"b_slice[{index}] = decode_b(b{copy});")
    return setup, fetch, keep


def _multiply_quad(tile: Tiled, corrections: Corrections) -> list[str]:
    """Adds the products of four steps, the `q`th in the slice, to a thread's sums."""
    rows, quads = range(tile.own_rows), range(tile.own_columns // 4)
    a_at, b_at = f"y + q * {tile.a_pitch}u", f"x + q * {4 * tile.quads_across}u"
    lines = [] if tile.transposed else [f"let a{i} = a_slice[{a_at} + {i * tile.threads_down}u];" for i in rows]
    for step in range(4):
        if tile.transposed:
            for i in range(tile.own_rows // 4):
                lines.append(f"let t{step}_{i} = a_slice[{a_at} + {step * tile.rows // 4 + i * tile.threads_down}u];")
        for j in quads:
            lines.append(f"let w{step}_{j} = b_slice[{b_at} + {step * tile.quads_across + j * tile.threads_across}u];")
            if corrections.column_sums:
                lines.append(f"c{j} = multiply_add(c{j}, ONES, w{step}_{j});")
        for i in rows:
            value = f"t{step}_{i // 4}[{i % 4}]" if tile.transposed else f"a{i}[{step}]"
            lines += [f"s{i}_{j} = multiply_add(s{i}_{j}, {value}, w{step}_{j});" for j in quads]
            if corrections.row_sums:
                lines.append(f"r{i} += dot_words({value}, ONES);")
    return lines


def _tiled(tile: Tiled, corrections: Corrections) -> list[str]:
    rows, quads = range(tile.own_rows), range(tile.own_columns // 4)
    sums = [f"s{i}_{j}" for i in rows for j in quads]
    setup, fetch, keep = (a + b for a, b in zip(_copy_a(tile), _copy_b(tile), strict=True))
    if tile.unrolled:
        heads = [f"{{ const q = {q}u;" for q in range(tile.quads_deep)]
    else:
        heads = [f"for (var q = 0u; q < {tile.quads_deep}u; q++) {{"]
    multiply = [line for head in heads for line in (head, *_multiply_quad(tile, corrections), "}")]
    together = tile.rows_together
    return [
        f"var<workgroup> a_slice: array<Quad, {tile.a_quads}>;",
        f"var<workgroup> b_slice: array<Quad, {tile.b_quads}>;",
        f"@compute @workgroup_size({tile.threads})",
        _MAIN,
        f"let top = group.y * {tile.rows}u;",
        f"let left = group.x * {tile.columns}u;",
        f"let x = thread % {LANES_ACROSS}u + thread / {LANES_ACROSS * tile.threads_down}u * {LANES_ACROSS}u;",
        f"let y = thread / {LANES_ACROSS}u % {tile.threads_down}u;",
        *(f"var {name} = Sums();" for name in sums),
        *(f"var r{i} = Sum();" for i in rows),
        *(f"var c{j} = Sums();" for j in quads),
        "var next = 0u;",
        *setup,
        *fetch,
        "while next < block.depth {",
        *keep,
        _BARRIER,
        f"next += {tile.steps}u * STEP;",
        *fetch,
        *multiply,
        _BARRIER,
        "}",
        # A loop over copies of the sums, so that the output stage is compiled once.
        f"var sums = array({', '.join(sums)});",
        f"var row_sums = array({', '.join(f'r{i}' for i in rows)});",
        f"var column_sums = array({', '.join(f'c{j}' for j in quads)});",
        f"for (var own = 0u; own < {len(sums)}u; own++) {{",
        f"let i = own / {len(quads)}u;",
        f"let j = own % {len(quads)}u;",
        f"let row = top + (y + i / {together}u * {tile.threads_down}u) * {together}u + i % {together}u;",
        f"let column = left + 4u * (x + j * {tile.threads_across}u);",
        "write_quad(vec4(group.z, row, 0u, column), sums[own], row_sums[i], column_sums[j]);",
        "}",
        "}",
    ]


def _few_rows(tile: FewRows, corrections: Corrections) -> list[str]:
    rows, steps = range(tile.rows), range(4)
    loop = [f"let w{step} = decode_b(fetch_b(b_at, next + {step}u * STEP));" for step in steps]
    loop += [f"let a{i} = decode_a(fetch_a(a{i}_at, next));" for i in rows]
    loop += [f"s{i} = multiply_add(s{i}, a{i}[{step}], w{step});" for i in rows for step in steps]
    shared = [f"s{i}" for i in rows]
    if corrections.row_sums:
        loop += [f"r[{i}] += dot_words(a{i}[{step}], ONES);" for i in rows for step in steps]
        shared.append("r")
    if corrections.column_sums:
        loop += [f"c = multiply_add(c, ONES, w{step});" for step in steps]
        shared.append("c")

    share = [f"shares[{slot * tile.threads}u + thread] = {name};" for slot, name in enumerate(shared)]
    add_up = list(share)
    for half in tile.halves:
        adds = [f"{name} += shares[{slot * tile.threads + half}u + thread];" for slot, name in enumerate(shared)]
        add_up += [_BARRIER, f"if thread < {half}u {{", *adds, *share, "}"]
    return [
        f"var<workgroup> shares: array<Sums, {len(shared) * tile.threads}>;",
        f"@compute @workgroup_size({tile.threads})",
        _MAIN,
        f"let top = group.y * {tile.rows}u;",
        f"let column = group.x * {tile.columns}u + thread % {tile.threads_across}u * 4u;",
        "let b_at = b_start(group.z, column);",
        *(f"let a{i}_at = a_start(group.z, top + {i}u);" for i in rows),
        *(f"var s{i} = Sums();" for i in rows),
        "var r = Sums();",
        "var c = Sums();",
        f"let first = thread / {tile.threads_across}u * 4u * STEP;",
        f"for (var next = first; next < block.depth; next += {4 * tile.threads_down}u * STEP) {{",
        *loop,
        "}",
        *add_up,
        f"if thread < {tile.threads_across}u {{",
        f"var sums = array({', '.join(f's{i}' for i in rows)});",
        f"for (var i = 0u; i < {tile.rows}u; i++) {{",
        "write_quad(vec4(group.z, top + i, 0u, column), sums[i], r[i], c);",
        "}",
        "}",
        "}",
    ]


def main_function(tile: Tile, corrections: Corrections) -> str:
    return "\n".join(_tiled(tile, corrections) if isinstance(tile, Tiled) else _few_rows(tile, corrections))
