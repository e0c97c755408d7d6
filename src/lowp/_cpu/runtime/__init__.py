"""Running a program: its memory, the loop over its dispatches, and the threads that share each one."""

from lowp._cpu import memory

__all__ = ["memory"]
