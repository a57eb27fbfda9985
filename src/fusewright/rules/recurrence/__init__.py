"""Turns unrolled recurrent cells back into layers.

`RULES` must see the graph before products are merged or folded. `LAYER_RULES` tidy up after them.
"""

from fusewright.rules.recurrence import heads, layers, pieces, rolling

RULES = [rolling.spelled_out_sigmoid, pieces.join_layer_pieces, rolling.roll_cells]
LAYER_RULES = [
    layers.join_neighbouring_slices,
    heads.apply_to_all_steps,
    layers.cancel_reversals,
    layers.drop_zero_operands,
    layers.run_layer_backwards,
    layers.pair_directions,
    layers.use_last_state,
]
