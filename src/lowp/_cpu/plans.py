"""A *plan* is a whole model's program for a range of sizes, as plain data. It holds no address, so it can be stored."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowp._cpu.program import Argument, Array, Dispatch, Machine, Program, Temporary
from lowp._cpu.runtime.formulas import Formulas, FormulaWriter
from lowp._cpu.runtime.link import Image, Relocatable
from lowp._spec.symbols import LARGEST_PRODUCT, Assumptions, Symbolic, is_zero, traced


class Blame(NamedTuple):
    """What to say if a dispatch ends the run."""

    nodes: str
    overflow_message: str | None


class ArraySpec(NamedTuple):
    """An array in C order, whose sizes may be symbolic."""

    shape: tuple[int, ...]
    dtype: np.dtype


class Interface(NamedTuple):
    """What a call passes: arrays, and then integers. Each size is fixed or a bare symbol."""

    arrays: Sequence[ArraySpec]
    numbers: Sequence[int]


class ModelPlan(NamedTuple):
    """The program's late values are its results and then its inputs. `Image` defines `sized` and `choices`."""

    machine: Machine
    inputs: list[tuple[str, list[int | None]]]  # a dtype and a shape, where None is a reading
    numbers: int  # readings that follow the arrays
    results: list[tuple[str, list[int]]]  # a dtype and each axis's slot
    image: Relocatable
    formulas: Formulas
    sized: array
    choices: array
    blame: list[Blame]  # for each launch
    own_workspace: np.ndarray | None
    overwrites: bool = False  # some of its inputs


def check_bytes(nbytes: int) -> int:
    if traced(nbytes) >= LARGEST_PRODUCT:
        raise MemoryError(f"a tensor of about {traced(nbytes):.1e} bytes is too large to allocate")
    return nbytes


def temporary(nbytes: int) -> Temporary:
    return Temporary(check_bytes(nbytes))


def make_plan(
    machine: Machine,
    interface: Interface,
    arrays: tuple[Sequence[Array], Sequence[Array]],
    dispatches: Sequence[tuple[Dispatch, Blame]],
    assumptions: Sequence[Assumptions],
) -> ModelPlan:
    """`arrays` are the inputs and the results. The plan is for the sizes that keep the guards of all `assumptions`."""
    inputs, results = arrays
    for result in results:
        check_bytes(result.layout.nbytes)
    first, *others = [array.start for array in (*results, *inputs)] or [Argument()]
    image = Image(Program(first, others, [dispatch for dispatch, _ in dispatches]))
    own_workspace = image.own_workspace()
    sizes = [*(size for spec in interface.arrays for size in spec.shape), *interface.numbers]
    writer = FormulaWriter([size for size in sizes if type(size) is Symbolic])
    totals: dict[int, int] = {}
    for word, size in image.sized:
        totals[word] = totals[word] + size if word in totals else size
    sized = array(
        "q", [field for word, size in totals.items() if not is_zero(size) for field in (word, writer.slot(size))]
    )
    choices = array("q", [field for *words, which in image.choices for field in (*words, writer.slot(which))])
    shapes = [(result.layout.dtype.name, [writer.slot(size) for size in result.layout.shape]) for result in results]
    for assumed in assumptions:
        for condition, outcome in assumed.guards:
            writer.require(condition, outcome)
    return ModelPlan(
        machine=machine,
        inputs=[
            (x.dtype.name, [None if type(size) is Symbolic else size for size in x.shape]) for x in interface.arrays
        ],
        numbers=len(interface.numbers),
        results=shapes,
        image=image.relocatable,
        formulas=writer.formulas,
        sized=sized,
        choices=choices,
        blame=[blame for _, blame in dispatches],
        own_workspace=own_workspace,
    )
