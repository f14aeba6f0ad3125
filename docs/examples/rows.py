"""One sample a row, weights in x out, biases as vectors. ReLU hidden layers, softmax and cross-entropy.

mnist-bp check --backprop rows.py:backprop
"""

import numpy as np


def activation(z):
    return np.maximum(z, 0)


def activation_prime(z):
    return z > 0


def output(z):
    powers = np.exp(z - z.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def output_error(a, y):
    return a - y


def backprop(weights, biases, X, Y):
    N = X.shape[0]
    hs, zs = [X], []
    for W, b in zip(weights, biases, strict=True):
        zs.append(hs[-1] @ W + b)
        hs.append(activation(zs[-1]))

    dz = output_error(output(zs[-1]), Y) / N
    dWs, dbs = [], []
    for i in reversed(range(len(weights))):
        dWs.append(hs[i].T @ dz)
        dbs.append(dz.sum(axis=0))
        if i > 0:
            dh = dz @ weights[i].T
            dz = dh * activation_prime(zs[i - 1])
    return dWs[::-1], dbs[::-1]
