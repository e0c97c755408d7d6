"""An export's size and workspace, against the plan that a session on one thread would make for its target."""

import numpy as np
from export.linking import macro

from lowp._cpu.llvm.records import WORD
from lowp._cpu.program import Machine
from lowp._cpu.runtime.records import Executable
from lowp._export.targets import choose_target
from lowp._graph.runner import Request
from lowp._spec.symbols import OPERATIONS


def _workspace_bytes(plan, arguments):
    """As a call works it out."""
    values, word = plan.formulas.values.tolist(), Executable.offset("workspace_bytes") // WORD
    shapes = zip(plan.inputs, arguments, strict=True)
    readings = [size for (_, shape), x in shapes for known, size in zip(shape, x.shape, strict=True) if known is None]
    values[: len(readings)] = readings
    for code, target, *slots in np.reshape(plan.formulas.steps, (-1, 5)).tolist():
        operation = list(OPERATIONS)[code]
        count = {"is_zero": 1, "is_natural": 1, "where": 3}.get(operation, 2)
        values[target] = OPERATIONS[operation](*(values[slot] for slot in slots[:count]))
    return plan.image.words[word] + sum(values[slot] for at, slot in np.reshape(plan.sized, (-1, 2)) if at == word)


def check_bounds(folder, session, feeds, triple, kernel):
    target, request = choose_target(triple, kernel), Request(tuple(port.name for port in session.get_outputs()))
    (route, model), arguments = session._runner.segment(request, feeds)
    plan = model.plan(arguments, target.kernel, Machine(1, target.l2_bytes), in_place=len(route.state))
    weights = {x.tobytes() for x in plan.image.constants}
    assert (folder / "net.o").stat().st_size <= sum(map(len, weights)) + 300_000
    state_bytes = sum(-(-x.nbytes // 64) * 64 for x in route.state.values())
    assert int(macro(folder, "NET_WORKSPACE_BYTES")) <= _workspace_bytes(plan, arguments) + state_bytes
