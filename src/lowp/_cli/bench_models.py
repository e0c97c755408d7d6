"""`lowp bench MODEL...`: whole models, beside the other runtimes."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lowp._bench import environment, models
from lowp._bench.feeds import Ranges, draw_sizes, parse_ranges, random_feeds, size_names
from lowp._bench.runtimes import RUNTIMES
from lowp._cli import bench_options, files
from lowp._model_files import open_session

PEERS = [name for name in RUNTIMES if name != "lowp"]
_MOST_INPUTS_NAMED = 4  # a language model has two for each layer
_MARKS = {True: " ", False: "*", None: "?"}


def _case(path: str, ranges: Ranges, inputs: Sequence[str], read: Callable[..., Any]) -> tuple[models.Case, list[str]]:
    """A case, and the names that --size may use for it."""
    ports = open_session(path).get_inputs()
    given = read(inputs, ports, draw_sizes(ranges, 0))
    made_up = [port for port in ports if port.name not in given]
    case = models.Case(path, Path(path), lambda seed: random_feeds(made_up, draw_sizes(ranges, seed), seed) | given)
    if any(len(each) > 1 for name in size_names(made_up) for each in ranges.get(name, ())):
        case = case._replace(stream=partial(models.requests, case.feeds))
    return case, [*size_names(made_up), *given]


def cases(
    paths: Sequence[str],
    size_texts: Sequence[str] = (),
    inputs: Sequence[str] = (),
    read: Callable[..., Any] = files.read_feeds,
) -> list[models.Case]:
    sizes = dict(map(parse_ranges, size_texts))
    opened = [_case(path, sizes, inputs, read) for path in paths]
    known = list(dict.fromkeys(name for _, names in opened for name in names))
    if unknown := [name for name in sizes if name not in known]:
        raise ValueError(
            f"--size names {unknown[0]!r}, which is no input, nor a free size of a random one; choose from {known}"
        )
    return [case for case, _ in opened]


def choose_runtimes(requested: str | None) -> list[str]:
    return bench_options.choose_peers(requested, {name: environment.lacking(RUNTIMES[name].package) for name in PEERS})


def _time_cell(result: dict[str, Any]) -> str:
    return f"{1000 * result['seconds']:.3f}{_MARKS[result['right']]}"


def _load_cell(result: dict[str, Any], key: str, unit: float) -> str:
    return "- " if result[key] is None else f"{result[key] / unit:.0f} "


def _print_figures(rows: list[Any], title: str, cell: Callable[[Any], str], with_lead: bool = False) -> None:
    names = [name for name in RUNTIMES if any(name in row["results"] for row in rows)]
    lines = [[title, *(f"{name} " for name in names)]]
    lines += [
        [row["model"], *(cell(row["results"][n]) if n in row["results"] else "- " for n in names)] for row in rows
    ]
    if with_lead:
        leads = ["-" if row["over_fastest_peer"] is None else f"{row['over_fastest_peer']:.2f}" for row in rows]
        lines = [[*line, lead] for line, lead in zip(lines, ["lowp's lead", *leads], strict=True)]
    width = max(len(line[0]) for line in lines)
    print("", *(f"{first:{width}}" + "".join(f"{text:>13}" for text in rest) for first, *rest in lines), sep="\n")


def _print_table(report: dict[str, Any]) -> None:
    rows = report["models"]
    bench_options.print_setup(report)
    _print_figures(rows, "ms a call", _time_cell, with_lead=report["over_fastest_peer"] is not None)
    if "load_seconds" in rows[0]["results"]["lowp"]:
        _print_figures(rows, "ms to load", partial(_load_cell, key="load_seconds", unit=1e-3))
        _print_figures(rows, "peak MiB", partial(_load_cell, key="peak_bytes", unit=2**20))
    print()
    for row in rows:
        shapes = [f"{name} {'x'.join(map(str, shape)) or 'scalar'}" for name, shape in row["inputs"].items()]
        if len(shapes) > _MOST_INPUTS_NAMED:
            shapes[_MOST_INPUTS_NAMED:] = [f"and {len(shapes) - _MOST_INPUTS_NAMED} more"]
        takes = "takes sizes that change, such as" if row["sizes_change"] else "takes"
        print(f"{row['model']} {takes} {', '.join(shapes) or 'no input'}.")
        for name, reason in row["refusals"].items():
            print(f"{name} cannot run {row['model']}: {reason}")
    verdicts = {result["right"] for row in rows for result in row["results"].values()}
    if verdicts == {True}:
        print("Every result is right.")
    if False in verdicts:
        print("* marks a wrong result.")
    if None in verdicts:
        print("? marks an unchecked result: that needs onnxruntime to run a .onnx, and ai-edge-litert a .tflite.")
    bench_options.print_lead(report)


def run(chosen: Sequence[models.Case], args: argparse.Namespace) -> None:
    """`args` has the flags of `bench_options`."""
    threads, rounds = bench_options.threads(args), bench_options.rounds(args)
    peers = choose_runtimes(args.peers)
    report = models.report(chosen, peers, threads=threads, rounds=rounds, with_load=bool(args.load))
    bench_options.show(args, report, _print_table)
    if wrong := [row["model"] for row in report["models"] if row["results"]["lowp"]["right"] is False]:
        raise RuntimeError(f"lowp's result is wrong for {', '.join(wrong)}; please report this bug, with `lowp info`")
