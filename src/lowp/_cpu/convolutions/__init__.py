"""Integer convolutions: which algorithm to use, and the filters in the form that it needs.

`Filters` is the front. For each new image it asks `choice` to rank the algorithms, and the best one that applies makes
a dispatch, in `as_product` or `algorithms`. What they derive from the weights is kept in a `FilterStore`.
"""

from lowp._cpu.convolutions.choice import AMONG_OTHERS, ONCE, REPEATED
from lowp._cpu.convolutions.filters import Filters

__all__ = ["AMONG_OTHERS", "ONCE", "REPEATED", "Filters"]
