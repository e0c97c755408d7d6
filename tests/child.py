"""Runs a test's body in a fresh interpreter, where a crash or a hang fails that test alone."""

import contextlib
import functools
import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

HANG_SECONDS = 240


def run_python(program, *, environment=None, timeout=HANG_SECONDS):
    """What the program prints, once it has exited cleanly. A value of None in `environment` unsets a variable."""
    paths = os.pathsep.join(filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH"))))
    variables = os.environ | {"PYTHONPATH": paths} | (environment or {})
    with subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-c", program],
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except BaseException:
            with contextlib.suppress(AttributeError, ProcessLookupError):  # Windows has no process groups
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            raise
    assert process.returncode == 0, f"exit status {process.returncode}\n{output[-500:]}\n{errors[-4000:]}"
    return output


def in_child(test):
    """The test runs in a new process, which imports its file again. Its arguments must be literals."""

    @functools.wraps(test)
    def launch(**arguments):
        function = f"runpy.run_path({inspect.getfile(test)!r})[{test.__name__!r}].__wrapped__"
        run_python(f"import runpy; {function}(**{arguments!r})")

    return launch
