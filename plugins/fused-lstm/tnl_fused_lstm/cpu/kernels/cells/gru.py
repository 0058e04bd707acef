"""The GRU: the reset, update and new gates, and the state h."""

from ..activations import sigmoid, tanh
from ..machine import inline
from ..vector import Vectors, multiply_add, splat

GATES, STATES, NOTES, SUMS_APART = 3, 1, 1, True


@inline
def activate(from_input: Vectors, from_h: Vectors) -> tuple[Vectors, Vectors]:
    """Return the gates, and as a note the sum that the reset gate multiplies."""
    r, z = sigmoid(from_input[0] + from_h[0]), sigmoid(from_input[1] + from_h[1])
    return (r, z, tanh(multiply_add(r, from_h[2], from_input[2]))), (from_h[2],)


@inline
def advance(gates: Vectors, state: Vectors) -> Vectors:
    """Return the next h."""
    _, z, n = gates
    return (multiply_add(z, state[0] - n, n),)


@inline
def differentiate(gates: Vectors, notes: Vectors, state: Vectors, d_next: Vectors) -> tuple[Vectors, ...]:
    """Return the gradients of both sums and of the state."""
    r, z, n = gates
    dh, one = d_next[0], splat(1.0)
    dn = dh * (one - z) * (one - n * n)
    dr = dn * notes[0] * (r * (one - r))
    dz = dh * (state[0] - n) * (z * (one - z))
    return (dr, dz, dn), (dr, dz, dn * r), (dh * z,)
