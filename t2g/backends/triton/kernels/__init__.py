"""The kernels themselves. Their parameters are filled in by name, so one name means one thing in all of them.

NODES, WIDTH, LAYERS and OUTPUTS are the model's sizes. A PADDED size is the power of two that a block needs.
An activation is laid out as (tiles, NODES, 32 rows, PADDED_WIDTH). An entry is one code of one row.
"""
