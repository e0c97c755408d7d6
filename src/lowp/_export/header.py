"""The C header of an exported model."""

from __future__ import annotations

import json
import math
import textwrap
from collections.abc import Sequence

import numpy as np

import lowp
from lowp._export.interface import ALIGNMENT, CInterface, Status
from lowp._export.targets import ExportTarget
from lowp._graph.session import Port

_C_TYPES = {"bool": "bool", "float16": "uint16_t", "float32": "float", "float64": "double"}
_MEANINGS = {
    Status.OK: "success",
    Status.UNSUPPORTED_CPU: "this CPU or system lacks the kernel's instructions",
    Status.BAD_INDEX: "an index, such as a token's, is outside its table",
    Status.OVERFLOW: "an exact result does not fit its type",
    Status.BAD_WORKSPACE: "it is null or misaligned, or should hold state but was not reset",
}

_TEMPLATE = """\
/* {model}, exported by lowp {version} for {triple} and the kernel {kernel}. Link with {name}.o. */
#ifndef {NAME}_LOWP_H
#define {NAME}_LOWP_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* Arrays are in C order, and must overlap neither an output nor the workspace.
   The real value of a code is scale * (code - zero point). */

{ports}

/* What a run returns. After an error the outputs mean nothing, and the model's state is as it was. */
{statuses}

/* The caller's memory, aligned to {alignment}. It holds all that changes, so runs on different ones may overlap. */
#define {NAME}_WORKSPACE_BYTES {workspace_bytes}

/* Call this first, and whenever the model's state should start again. {state} */
void {name}_reset(void *workspace);

int {name}_run({arrays}void *workspace);

/* Calls work(job, i) once for each i from 0 to count - 1, on any threads and in any order, and returns when all
   those calls have. */
typedef void {name}_parallel(void *context, int count, void (*work)(void *job, int i), void *job);

/* More threads than this go unused. */
#define {NAME}_MAX_THREADS {most_threads}

/* The workspace of {name}_run_threads. It serves {name}_run and fewer threads too. */
#define {NAME}_THREADS_WORKSPACE_BYTES(threads) \\
    ((threads) < 2 ? {NAME}_WORKSPACE_BYTES \\
                   : {shared_bytes} + {seat_bytes}L * ((threads) < {NAME}_MAX_THREADS ? (threads) : {NAME}_MAX_THREADS))

/* The same bits as {name}_run. Each step that is worth sharing goes to parallel, with context and a count of at most
   threads. */
int {name}_run_threads({arrays}void *workspace,
    int threads, {name}_parallel *parallel, void *context);

#ifdef __cplusplus
}}
#endif

#endif
"""


def _quoted(text: str) -> str:
    """As ASCII on one line, with nothing that could open or close a comment, or be a trigraph."""
    return json.dumps(text).replace("*", r"\u002a").replace("?", r"\u003f")


def _roles(role: str, count: int) -> list[str]:
    return [role] if count == 1 else [f"{role}{number}" for number in range(count)]


def _c_type(port: Port) -> str:
    assert port.dtype is not None
    return _C_TYPES.get(port.dtype.name, f"{port.dtype.name}_t")


def _float(scale: float) -> str:
    if not math.isfinite(scale):
        return f"({np.sign(np.nan_to_num(scale))}f / 0.0f)"
    return f"{np.float32(scale)!s}f"


def _literal(values: Sequence[str] | str) -> str:
    if isinstance(values, str):
        return f"({values})" if values.startswith("-") else values
    return " \\\n    ".join(textwrap.wrap("{" + ", ".join(values) + "}", 100, break_on_hyphens=False))


def _describe(prefix: str, role: str, port: Port) -> str:
    macro = f"#define {prefix}_{role.upper()}"
    shape = [size for size in port.shape or () if isinstance(size, int)]
    facts = [f"{port.dtype}", f"shape {shape}"]
    lines = [f"{macro}_ELEMENTS {math.prod(shape)}"]
    if port.dtype == np.float16:
        facts[0] += " as its bits"
    if port.scale is None or port.zero_point is None:
        facts.append("no scale or zero point")
    else:
        scale = [*map(_float, port.scale)] if isinstance(port.scale, list) else _float(port.scale)
        zero = [*map(str, port.zero_point)] if isinstance(port.zero_point, list) else str(port.zero_point)
        facts.append("a scale for each channel" if isinstance(scale, list) else f"scale {scale.removesuffix('f')}")
        facts.append("a zero point for each channel" if isinstance(zero, list) else f"zero point {zero}")
        lines += f"{macro}_SCALE {_literal(scale)}", f"{macro}_ZERO_POINT {_literal(zero)}"
    return "\n".join([f"/* {role} is {_quoted(port.name)}: {', '.join(facts)} */", *lines])


def header(
    interface: CInterface, target: ExportTarget, model: str, inputs: Sequence[Port], outputs: Sequence[Port]
) -> str:
    prefix, together = interface.name.upper(), interface.together
    roles = [*_roles("input", len(inputs)), *_roles("output", len(outputs))]
    ports = [*inputs, *outputs]
    qualifiers = ["const "] * len(inputs) + [""] * len(outputs)
    arrays = (f"{const}{_c_type(port)} *{role}, " for const, port, role in zip(qualifiers, ports, roles, strict=True))
    least_shared = interface.workspace_bytes - min(together.threads, 2) * together.seat_bytes
    return _TEMPLATE.format(
        model=_quoted(model),
        version=lowp.__version__,
        triple=target.triple,
        kernel=target.kernel.name,
        name=interface.name,
        NAME=prefix,
        ports="\n\n".join(_describe(prefix, role, port) for role, port in zip(roles, ports, strict=True)),
        statuses="\n".join(f"#define {prefix}_{x.name} {x.value} /* {_MEANINGS[x]} */" for x in Status),
        alignment=ALIGNMENT,
        workspace_bytes=interface.workspace_bytes,
        state="This model keeps state." if interface.state_bytes else "This model has none.",
        arrays="".join(arrays),
        most_threads=together.threads,
        shared_bytes=max(interface.arena_at + together.arena_bytes, least_shared),
        seat_bytes=together.seat_bytes,
    )
