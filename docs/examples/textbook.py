"""Right backpropagation for ReLU hidden layers, a sigmoid output and the quadratic cost. Each column is a sample.

mnist-bp check --backprop textbook.py:backprop
"""

import numpy as np


def backprop(weights, biases, x, y):
    m = y.shape[1]
    activations, zs = [x], []
    for w, b in zip(weights, biases, strict=True):
        z = w @ activations[-1] + b
        zs.append(z)
        activations.append(np.maximum(z, 0) if len(zs) < len(weights) else 1 / (1 + np.exp(-z)))

    a = activations[-1]
    delta = (a - y) * a * (1 - a)  # BP1
    grad_w, grad_b = [], []
    for k in reversed(range(len(weights))):
        grad_b.insert(0, delta.mean(axis=1, keepdims=True))  # BP3
        grad_w.insert(0, delta @ activations[k].T / m)  # BP4
        if k > 0:
            delta = (weights[k].T @ delta) * (zs[k - 1] > 0)  # BP2
    return grad_w, grad_b
