"""Running a program: linking it, the loop over its dispatches, and the threads that share each one."""
