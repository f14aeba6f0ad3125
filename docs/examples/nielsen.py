"""A class in the style of Nielsen's book: one sample at a time, and the biases' gradients first.

mnist-bp check --backprop nielsen.py:Network.backprop
"""

from itertools import pairwise

import numpy as np


def activation(z):
    return 1 / (1 + np.exp(-z))


def activation_prime(z):
    return activation(z) * (1 - activation(z))


def output(z):
    return activation(z)


def output_error(a, y):
    return (a - y) * a * (1 - a)


class Network:
    def __init__(self, sizes):
        self.num_layers = len(sizes)
        self.sizes = sizes
        self.biases = [np.random.randn(units, 1) for units in sizes[1:]]
        self.weights = [np.random.randn(units, inputs) for inputs, units in pairwise(sizes)]

    def backprop(self, x, y):
        activations, zs = [x], []
        for b, w in zip(self.biases, self.weights, strict=True):
            zs.append(np.dot(w, activations[-1]) + b)
            activations.append(activation(zs[-1]))

        nabla_b = [np.zeros_like(b) for b in self.biases]
        nabla_w = [np.zeros_like(w) for w in self.weights]
        delta = output_error(output(zs[-1]), y)
        for layer in range(1, self.num_layers):
            if layer > 1:
                w = self.weights[-layer + 1]
                delta = np.dot(w.T, delta) * activation_prime(zs[-layer])
            nabla_b[-layer] = delta
            nabla_w[-layer] = np.dot(delta, activations[-layer - 1].T)
        return nabla_b, nabla_w
