"""ONNX's operators in terms of lowp's graph. `values` holds what passes between them. The rest go by family."""

from lowp.onnx._translate import (
    attention,
    bert,
    bitsandbytes,
    block_tables,
    blocks,
    codes,
    elementwise,
    grouped_attention,
    indexing,
    movement,
    pools,
    products,
    recurrent,
    reductions,
    resize,
    rotary,
    shapes,
)
from lowp.onnx._translate.table import TRANSLATORS, translate

__all__ = ["FAMILIES", "TRANSLATORS", "translate"]

# They fill the table.
FAMILIES = (
    attention,
    bert,
    bitsandbytes,
    block_tables,
    blocks,
    codes,
    elementwise,
    grouped_attention,
    indexing,
    movement,
    pools,
    products,
    recurrent,
    rotary,
    reductions,
    resize,
    shapes,
)
