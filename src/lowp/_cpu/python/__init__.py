"""Programs as Python callables. Only this folder knows CPython's and NumPy's objects."""
