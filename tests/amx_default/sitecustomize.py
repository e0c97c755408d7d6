"""With this folder on PYTHONPATH, `amx` is the default kernel of every process, modelled if the CPU lacks it.

Nothing is imported until lowp first lists its kernels, since tests watch what a process imports.
"""

import sys
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

_TESTS = str(Path(__file__).parents[1])


def _list_amx_first(kernels):
    native = kernels.usable

    @cache
    def usable():
        if "amx" in native():
            return native()
        sys.path.append(_TESTS)
        import isa_models

        return {"amx": isa_models.granted_amx(), **native()}

    kernels.usable = usable


class _Finder:
    def find_spec(self, name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == "lowp._cpu.kernels" else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_change(module):
            execute(module)
            _list_amx_first(module)

        spec.loader.exec_module = execute_and_change
        return spec


sys.meta_path.insert(0, _Finder())
