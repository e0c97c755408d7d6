"""Getting threads out of LLVM and GPU drivers before the process ends and destroys those libraries' globals."""

from __future__ import annotations

import atexit
from collections.abc import Callable


class _LastAction:
    """CPython calls every exit handler, then drops them all, and only then stops daemon threads."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action, self._exiting = action, False

    def __call__(self) -> None:
        self._exiting = True

    def __del__(self) -> None:
        if self._exiting:  # multiprocessing drops the handlers in a forked child without calling them
            self._action()


def after_exit_handlers(action: Callable[[], object]) -> None:
    """Runs `action` after every atexit handler, since one of those may still wait for a thread that uses lowp."""
    atexit.register(_LastAction(action))
