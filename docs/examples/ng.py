"""Dictionaries and caches in the style of Ng's course. ReLU hidden layers, a sigmoid output and cross-entropy.

mnist-bp check --backprop ng.py:L_model_backward
"""

import numpy as np


def activation(Z):
    return np.maximum(0, Z)


def activation_prime(Z):
    return Z > 0


def output(Z):
    return 1 / (1 + np.exp(-Z))


def output_error(AL, Y):
    return AL - Y


def L_model_forward(X, parameters):
    L = len(parameters) // 2
    A, caches = X, []
    for i in range(1, L + 1):
        W, b = parameters["W" + str(i)], parameters["b" + str(i)]
        Z = np.dot(W, A) + b
        caches.append((A, W, Z))
        A = activation(Z) if i < L else output(Z)
    return A, caches


def linear_backward(dZ, cache):
    A_prev, W, _ = cache
    m = A_prev.shape[1]
    dW = 1 / m * np.dot(dZ, A_prev.T)
    db = 1 / m * np.sum(dZ, axis=1, keepdims=True)
    return np.dot(W.T, dZ), dW, db


def L_model_backward(AL, Y, caches):
    grads = {}
    dZ = output_error(AL, Y)
    for i in range(len(caches), 0, -1):
        dA_prev, grads["dW" + str(i)], grads["db" + str(i)] = linear_backward(dZ, caches[i - 1])
        if i > 1:
            dZ = dA_prev * activation_prime(caches[i - 2][2])
    return grads
