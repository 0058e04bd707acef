"""The mathematics of each cell, on one vector of units. A cell is a module with these names.

    GATES           The blocks of rows in its weights, in torch's order.
    STATES          The tensors of its state, one or two. The first is h, which is also the output.
    NOTES           How many values it keeps for the backward pass, beside one for each gate.
    SUMS_APART      Whether it needs a gate's sum from the input and that from h apart. If not, it may
                    only add the two, and their gradients are the same.
    activate        (from_input, from_h) -> gates, notes. The sums include their biases.
    advance         (gates, state) -> the next state.
    differentiate   (gates, notes, state, d_next) -> d_from_input, d_from_h, d_state. `d_state` leaves out
                    what reaches h through the weights.

Every argument and result is a tuple of vectors.
"""
