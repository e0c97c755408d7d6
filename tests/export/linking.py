"""Exports a model, links it with `main.c`, and runs it here or under QEMU."""

import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lowp._cli import main
from lowp._cpu import host, kernels

NEEDS_C = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
STRICT = ["-O1", "-Wall", "-Wextra", "-Werror", "-Wl,--fatal-warnings"]
KERNELS_HERE = [kernel.name for kernel in kernels.TABLE if kernel.is_usable(host.features())]
RESET = None  # among feeds


def export(model, folder, *flags):
    """With this CPU's best kernel by default, even where the tests model a better one."""
    chosen = () if {"--kernel", "--target"}.intersection(flags) else ("--kernel", KERNELS_HERE[0])
    assert main(["export", str(model), "-o", str(folder), *chosen, *flags]) == 0
    return folder


def succeed(*command, **options):
    result = subprocess.run(command, capture_output=True, timeout=240, **options)
    assert result.returncode == 0, result.stderr.decode()
    return result


def macro(folder, name):
    return re.search(rf"^#define {name} (\S+)", (folder / "net.h").read_text(), re.M)[1]


def size_flags(feeds):
    return [f"--size={name}={'x'.join(map(str, x.shape))}" for name, x in feeds.items() if x.ndim]


class Program:
    """`feeds` and `results` are examples, in the model's order. QEMU's `cpu` is of the `architecture`."""

    def __init__(self, folder, feeds, results, architecture=None):
        self._path, self._results, self._architecture = folder / "main", results, architecture or platform.machine()
        arrays = [*feeds.values(), *results]
        is_native = self._architecture == platform.machine()
        succeed(
            *(["cc"] if is_native else [f"{self._architecture}-linux-gnu-gcc", "-static"]),
            *(*STRICT, "-pthread", "-I", folder, f"-DINPUTS={len(feeds)}"),
            f"-DSIZES={','.join(str(x.nbytes) for x in arrays)}",
            f"-DARRAYS={','.join(f'a[{i}]' for i in range(len(arrays)))}",
            *(Path(__file__).with_name("main.c"), folder / "net.o", "-o", self._path),
        )

    def run(self, stream, threads=0, cpu=None):
        """Each run's status and the bytes of its outputs."""
        requests = (b"r" if x is RESET else b"x" + b"".join(map(np.ndarray.tobytes, x.values())) for x in stream)
        emulator = [f"qemu-{self._architecture}", "-cpu", cpu] if cpu else []
        result = succeed(*emulator, self._path, str(threads), input=b"".join(requests))
        self.shared_steps = len(re.search(rb"\.*\Z", result.stderr)[0])
        size = 1 + sum(y.nbytes for y in self._results)
        return [(result.stdout[at], result.stdout[at + 1 : at + size]) for at in range(0, len(result.stdout), size)]


def replies(session, stream):
    """What `Program.run` should give."""
    found = []
    for feeds in stream:
        if feeds is RESET:
            session.reset()
        else:
            found.append((0, b"".join(y.tobytes() for y in session.run(None, feeds))))
    return found
