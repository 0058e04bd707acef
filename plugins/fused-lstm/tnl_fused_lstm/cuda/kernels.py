"""The time loops, each a single kernel launch.

A program keeps the state of LANES lanes and UNITS units in registers for all steps. The programs that share
lanes exchange what the recurrence needs through memory, and meet once in each step. They are launched
cooperatively, which guarantees that all are running at once.

`table` has an entry for each step and lane: twice the position's row, plus 1 for a reset; or -2.
"""

import triton
import triton.language as tl

UNITS = tl.constexpr(16)
_CHUNK = tl.constexpr(128)
_VARYING = ["steps", "lanes", "direction", "directions"]


@triton.jit
def _meet(counters, times):
    """Wait until every program with the same lanes has come here so many times, and see what they wrote."""
    counter = counters + 32 * tl.program_id(1)
    tl.debug_barrier()
    tl.atomic_add(counter, 1, sem="release")
    while tl.atomic_add(counter, 0, sem="acquire") < times * tl.num_programs(0):
        pass
    tl.debug_barrier()


@triton.jit
def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _read(pointers, mask):
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _read_gates(at, hidden, mask):
    return (
        _read(at, mask),
        _read(at + hidden, mask),
        _read(at + 2 * hidden, mask),
        _read(at + 3 * hidden, mask),
    )


@triton.jit
def _write_gates(at, hidden, mask, i, f, g, o):
    tl.store(at, i, mask)
    tl.store(at + hidden, f, mask)
    tl.store(at + 2 * hidden, g, mask)
    tl.store(at + 3 * hidden, o, mask)


@triton.jit
def _entries(table, lane, count, steps, lanes, descending):
    """Read the table's step that comes after `count` others."""
    step = tl.where(descending, steps - 1 - count, count)
    return tl.load(table + step * lanes + lane, (lane < lanes) & (count < steps), -2)


@triton.jit
def _share(weight, lanes, hidden, direction, LANES: tl.constexpr):
    """Return the program's lanes, units, places in a state, and rows of the weights unit by unit."""
    lane = tl.program_id(1) * LANES + tl.arange(0, LANES)
    unit = (tl.program_id(0) * UNITS + tl.arange(0, UNITS))[None, :]
    state, real = (
        (direction * lanes + lane[:, None]) * hidden + unit,
        (lane[:, None] < lanes) & (unit < hidden),
    )
    gate = tl.program_id(0) * 4 * UNITS + tl.arange(0, 4 * UNITS)
    return lane, unit, state, real, weight + (gate % 4 * hidden + gate // 4) * hidden, gate < 4 * hidden


@triton.jit(do_not_specialize=_VARYING)
def forward(
    gates, h_before, c_before, weight, output, h_in, c_in, h_out, c_out,
    counters, table, steps, lanes, hidden, direction, directions,
    LANES: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Turn the input's sums in `gates` into the gates, and record each position's starting state."""
    lane, unit, state, real, weights, real_gate = _share(weight, lanes, hidden, direction, LANES)
    h, c = _read(h_in + state, real), _read(c_in + state, real)
    coming = _entries(table, lane, 0, steps, lanes, direction == 1)
    for count in range(steps):
        entry, coming = coming[:, None], _entries(table, lane, count + 1, steps, lanes, direction == 1)
        row, present, reset = entry >> 1, (entry >= 0) & real, entry & 1 == 1
        h, c = tl.where(reset, 0.0, h), tl.where(reset, 0.0, c)
        tl.store(h_before + row * hidden + unit, h, present)
        tl.store(c_before + row * hidden + unit, c, present)
        xi, xf, xg, xo = _read_gates(gates + row * 4 * hidden + unit, hidden, present)
        _meet(counters, count + 1)

        sums = tl.zeros((LANES, 4 * UNITS), tl.float32)
        for start in range(0, hidden, _CHUNK):
            k = start + tl.arange(0, _CHUNK)
            wanted = (entry >= 0) & (k[None, :] < hidden)
            left = tl.load(h_before + row * hidden + k[None, :], wanted, 0.0, cache_modifier=".cg")
            right = tl.load(weights[None, :] + k[:, None], real_gate[None, :] & (k[:, None] < hidden), 0.0)
            sums = tl.dot(left, right, sums, input_precision=PRECISION)
        even, odd = tl.split(tl.reshape(sums, (LANES, UNITS, 2, 2)))
        i, g = tl.split(even)
        f, o = tl.split(odd)
        i, f, g, o = tl.sigmoid(i + xi), tl.sigmoid(f + xf), _tanh(g + xg), tl.sigmoid(o + xo)
        c = tl.where(present, f * c + i * g, c)
        h = tl.where(present, o * _tanh(c), h)
        tl.store(output + (row * directions + direction) * hidden + unit, h, present)
        _write_gates(gates + row * 4 * hidden + unit, hidden, present, i, f, g, o)
    tl.store(h_out + state, h, real)
    tl.store(c_out + state, c, real)


@triton.jit(do_not_specialize=_VARYING)
def backward(
    gates, d_gates, c_before, weight, d_output, dh_in, dc_in, dh_out, dc_out, parts,
    counters, table, steps, lanes, hidden, direction, directions,
    LANES: tl.constexpr, PRECISION: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    """Fill `d_gates`. Each program leaves its gates' part of dh in `parts`, and sums its units' next step.

    PROGRAMS is at least the number of programs that share lanes. `parts` is `(2, PROGRAMS, lanes, hidden)`.
    """
    lane, unit, state, real, weights, real_gate = _share(weight, lanes, hidden, direction, LANES)
    dh, dc = _read(dh_in + state, real), _read(dc_in + state, real)
    coming, pending = (
        _entries(table, lane, 0, steps, lanes, direction == 0),
        tl.full((LANES, 1), -2, tl.int32),
    )
    own = parts + lane[:, None] * hidden
    for count in range(steps + 1):  # The last round only sums.
        entry, coming = coming[:, None], _entries(table, lane, count + 1, steps, lanes, direction == 0)
        row, present = entry >> 1, (entry >= 0) & real
        i, f, g, o = _read_gates(gates + row * 4 * hidden + unit, hidden, present)
        before = _read(c_before + row * hidden + unit, present)
        from_above = _read(d_output + (row * directions + direction) * hidden + unit, present)
        squashed = _tanh(f * before + i * g)
        _meet(counters, count + 1)

        dh = tl.where(pending >= 0, 0.0, dh)
        passes = (pending >= 0) & (pending & 1 == 0) & real
        for program in tl.static_range(PROGRAMS):
            part = own + (count % 2 * PROGRAMS + program) * lanes * hidden + unit
            dh += tl.load(part, passes & (program < tl.num_programs(0)), 0.0, cache_modifier=".cg")
        total = dh + from_above
        d_cell = dc + total * o * (1 - squashed * squashed)
        di, df = d_cell * g * (i * (1 - i)), d_cell * before * (f * (1 - f))
        dg, do = d_cell * i * (1 - g * g), total * squashed * (o * (1 - o))
        dc, pending = tl.where(entry & 1 == 1, 0.0, tl.where(present, d_cell * f, dc)), entry

        left = tl.reshape(tl.join(tl.join(di, dg), tl.join(df, do)), (LANES, 4 * UNITS)).to(
            weight.dtype.element_ty
        )
        mine = own + ((count + 1) % 2 * PROGRAMS + tl.program_id(0)) * lanes * hidden
        for start in range(0, hidden, _CHUNK):
            k = (start + tl.arange(0, _CHUNK))[None, :]
            right = tl.load(weights[:, None] + k, real_gate[:, None] & (k < hidden), 0.0)
            tl.store(mine + k, tl.dot(left, right, input_precision=PRECISION), (entry >= 0) & (k < hidden))
        _write_gates(d_gates + row * 4 * hidden + unit, hidden, present, di, df, dg, do)
    tl.store(dh_out + state, dh, real)
    tl.store(dc_out + state, dc, real)
