"""What one runtime takes to give a model's first result, in a fresh process that runs this file as its script."""

from __future__ import annotations

import json
import pickle
import re
import runpy
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def measure(runtime: str, path: Path, feeds: Mapping[str, Any], threads: int) -> dict[str, Any]:
    """`load_seconds`, from after the imports to the first result, and the whole process's `peak_bytes`."""
    request = pickle.dumps((runtime, path, dict(feeds), threads))
    child = subprocess.run([sys.executable, "-P", __file__], input=request, capture_output=True)
    if child.returncode:
        reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise RuntimeError(f"{runtime} failed to load {str(path)!r} in a fresh process ({reason}); leave out --load")
    return json.loads(child.stdout.splitlines()[-1])


def resident_bytes(field: str) -> int:
    """On Linux: VmRSS is what this process holds now, and VmHWM the most that it has."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def _peak_bytes() -> int | None:
    if sys.platform == "linux":  # where getrusage would count the parent's memory too
        return resident_bytes("VmHWM")
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


def _main() -> None:
    runtime, path, feeds, threads = pickle.load(sys.stdin.buffer)
    runtimes = runpy.run_path(str(Path(__file__).with_name("runtimes.py")))["RUNTIMES"]  # an import would load lowp
    load = runtimes[runtime].loader(path)
    start = time.perf_counter()
    run = load(feeds, threads)
    run(feeds)
    print(json.dumps({"load_seconds": time.perf_counter() - start, "peak_bytes": _peak_bytes()}))


if __name__ == "__main__":
    _main()
