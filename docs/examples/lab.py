"""The quadrant network's backpropagation, with and without the two faults of the MATLAB lab exercise it comes from.

mnist-bp check --recipe quadrants --backprop lab.py:faulty
mnist-bp check --recipe quadrants --backprop lab.py:mended
"""

import numpy as np


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def forward(weights, x):
    """Each layer's input [x; a] and its z. The first layer's own units are zeros."""
    a = np.zeros((weights[0].shape[1] - len(x[0]), x[0].shape[1]))
    inputs, zs = [], []
    for w, external in zip(weights, x, strict=True):
        inputs.append(np.vstack([external, a]))
        zs.append(w @ inputs[-1])
        a = np.maximum(zs[-1], 0)
    return inputs, zs


def backward(weights, x, y, bp2):
    inputs, zs = forward(weights, x)
    a = sigmoid(zs[-1])
    deltas = [(a - y) * a * (1 - a)]  # BP1
    for k in reversed(range(len(weights) - 1)):
        deltas.insert(0, bp2(weights[k + 1].T @ deltas[0], zs[k], last=k == len(weights) - 2))
    return [delta @ below.T / y.shape[1] for delta, below in zip(deltas, inputs, strict=True)], []  # BP4


def faulty(weights, biases, x, y):
    def bp2(carried, z, last):
        derivative = sigmoid(z) * (1 - sigmoid(z)) if last else z > 0  # fault 1: the last hidden layer is a ReLU too
        return carried[: len(z)] * derivative  # fault 2: the first rows belong to the external inputs

    return backward(weights, x, y, bp2)


def mended(weights, biases, x, y):
    def bp2(carried, z, last):
        return carried[-len(z) :] * (z > 0)

    return backward(weights, x, y, bp2)
