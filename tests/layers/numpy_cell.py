"""The LSTM's equations in NumPy, one position at a time. They take complex numbers, for derivatives."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def run(values, layers, directions, lengths, reset):
    """`values` holds "input", "h", "c" and the parameters under nn.LSTM's names."""
    below, final_h, final_c = values["input"], values["h"].astype(complex), values["c"].astype(complex)
    for layer in range(layers):
        output = np.zeros((*below.shape[:2], directions, final_h.shape[2]), complex)
        for direction, lane in np.ndindex(directions, len(lengths)):
            suffix, row = f"_l{layer}" + "_reverse" * direction, layer * directions + direction
            bias = values.get("bias_ih" + suffix, 0) + values.get("bias_hh" + suffix, 0)
            h, c = final_h[row, lane], final_c[row, lane]
            for t in range(lengths[lane])[:: 1 - 2 * direction]:
                if reset[t, lane]:
                    h, c = np.zeros_like(h), np.zeros_like(c)
                gates = values["weight_ih" + suffix] @ below[t, lane] + values["weight_hh" + suffix] @ h
                i, f, g, o = np.split(gates + bias, 4)
                c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
                h = sigmoid(o) * np.tanh(c)
                if "weight_hr" + suffix in values:
                    h = values["weight_hr" + suffix] @ h
                output[t, lane, direction] = h
            final_h[row, lane], final_c[row, lane] = h, c
        below = output.reshape(*below.shape[:2], -1)
    return below, final_h, final_c


def slope(loss, values, name, direction):
    """The derivative of `loss(values)` along one direction, exact to rounding, by a complex step."""
    return loss(values | {name: values[name] + 1e-30j * direction}).imag / 1e-30
