"""The LSTM: the input, forget, cell and output gates, and the state h and c."""

from ..activations import sigmoid, tanh
from ..machine import inline
from ..vector import Vectors, add_each, multiply_add, splat

GATES, STATES, NOTES, SUMS_APART = 4, 2, 0, False


@inline
def activate(from_input: Vectors, from_h: Vectors) -> tuple[Vectors, Vectors]:
    """Return the gates, and no notes."""
    i, f, g, o = add_each(from_input, from_h)
    return (sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)), ()


@inline
def advance(gates: Vectors, state: Vectors) -> Vectors:
    """Return the next h and c."""
    i, f, g, o = gates
    c = multiply_add(f, state[1], i * g)
    return o * tanh(c), c


@inline
def differentiate(gates: Vectors, notes: Vectors, state: Vectors, d_next: Vectors) -> tuple[Vectors, ...]:
    """Return the gradients of both sums and of the state."""
    i, f, g, o = gates
    dh, dc = d_next
    squashed, one = tanh(multiply_add(f, state[1], i * g)), splat(1.0)
    dc = multiply_add(dh * o, one - squashed * squashed, dc)
    sums = (
        dc * g * (i * (one - i)),
        dc * state[1] * (f * (one - f)),
        dc * i * (one - g * g),
        dh * squashed * (o * (one - o)),
    )
    return sums, sums, (splat(0.0), dc * f)
