"""The path by which released pickles name `Spec`."""

from lowp._spec.problem import Spec

__all__ = ["Spec"]
