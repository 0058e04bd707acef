"""The sigmoid and tanh of a vector, accurate to float32 relative to their own size."""

import math

from .machine import inline
from .vector import Vector, low_bits_as_exponent, multiply_add, splat, where_less

_LIMIT = 40.0  # Beyond this, a sigmoid is within 1e-17 of 0 or 1.
_ROUNDER = 1.5 * 2**23 + 127  # Added to a float32, leaves its nearest integer plus 127 in the lowest bits.
_LOG_2 = math.log(2)


@inline
def _expm1(x: Vector) -> Vector:
    """Compute exp(x) - 1 as 2^n (exp(r) - 1) + (2^n - 1), which keeps its precision near 0. NaN stays NaN."""
    x = where_less(x, splat(-_LIMIT), splat(-_LIMIT), x)
    x = where_less(splat(_LIMIT), x, splat(_LIMIT), x)
    rounded = multiply_add(x, splat(1 / _LOG_2), splat(_ROUNDER))
    r = multiply_add(rounded - splat(_ROUNDER), splat(-_LOG_2), x)
    # (exp(r) - 1 - r) / r^2, interpolated at Chebyshev points of |r| <= log(2) / 2.
    series = multiply_add(r, splat(0.00139261761), splat(0.00836317307))
    series = multiply_add(r, series, splat(0.0416665547))
    series = multiply_add(r, series, splat(0.16666577))
    series = multiply_add(r, series, splat(0.5))
    power = low_bits_as_exponent(rounded)
    return multiply_add(power, multiply_add(r * r, series, r), power - splat(1.0))


@inline
def sigmoid(x: Vector) -> Vector:
    """Return 1 / (1 + exp(-x)), which saturates at exactly 0 and 1."""
    return where_less(x, splat(-_LIMIT), splat(0.0), splat(1.0) / (_expm1(splat(0.0) - x) + splat(2.0)))


@inline
def tanh(x: Vector) -> Vector:
    """Return tanh(x), which saturates at exactly -1 and 1."""
    grown = _expm1(x + x)
    return grown / (grown + splat(2.0))
