"""Backpropagation in four equations. Run this file: it tells you which one to write next, and what is wrong with it.

Once all four are right, it trains a network on MNIST with your code.

Each layer computes z = W a + b and then a = f(z), where f is ReLU in the hidden layers and the sigmoid in the output
layer. Each column of x, y, z, a and δ is one of m samples. A sample's cost is C = ½‖a − y‖², and its δ is ∂C/∂z.
In NumPy, @ multiplies matrices, * multiplies entry by entry (⊙), and .T transposes.
"""

import numpy as np


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def relu(z):
    return np.maximum(z, 0)


def bp1_output_error(z, y):
    """BP1: δ = ∇ₐC ⊙ f′(z) in the output layer. z, y and the result are 10 x m."""
    raise NotImplementedError


def bp2_hidden_error(w_above, delta_above, z):
    """BP2: δ = (Wᵀδ) ⊙ f′(z) in a hidden layer, with W and δ of the layer above. The result has the shape of z."""
    raise NotImplementedError


def bp3_bias_gradient(delta):
    """BP3: ∂C/∂b = δ, averaged over the m samples. δ is units x m, and the result is units x 1."""
    raise NotImplementedError


def bp4_weight_gradient(delta, a_below):
    """BP4: ∂C/∂W = δ aᵀ, averaged over the m samples. a_below is inputs x m, and the result is units x inputs."""
    raise NotImplementedError


# The rest is written for you.


def forward(weights, biases, x):
    """Each layer's input, and its z."""
    inputs, zs = [], []
    for w, b in zip(weights, biases, strict=True):
        inputs.append(relu(zs[-1]) if zs else x)
        zs.append(w @ inputs[-1] + b)
    return inputs, zs


def backprop(weights, biases, x, y):
    inputs, zs = forward(weights, biases, x)
    delta = bp1_output_error(zs[-1], y)
    grad_w, grad_b = [], []
    for k in reversed(range(len(weights))):
        grad_b.insert(0, bp3_bias_gradient(delta))
        grad_w.insert(0, bp4_weight_gradient(delta, inputs[k]))
        if k > 0:
            delta = bp2_hidden_error(weights[k], delta, zs[k - 1])
    return grad_w, grad_b


def train(x, y, x_test, y_test, hidden=100, eta=1.0, batch_size=100, epochs=5, seed=0):
    rng = np.random.default_rng(seed)
    shapes = [(hidden, len(x)), (len(y), hidden)]
    weights = [rng.normal(0, inputs**-0.5, (units, inputs)) for units, inputs in shapes]
    biases = [np.zeros((units, 1)) for units, _ in shapes]
    samples = x.shape[1]
    for epoch in range(1, epochs + 1):
        for batch in np.array_split(rng.permutation(samples), samples // batch_size):
            grad_w, grad_b = backprop(weights, biases, x[:, batch], y[:, batch])
            for parameter, gradient in zip(weights + biases, grad_w + grad_b, strict=True):
                parameter -= eta * gradient
        _, zs = forward(weights, biases, x_test)
        accuracy = np.mean(zs[-1].argmax(axis=0) == y_test.argmax(axis=0))
        print(f"epoch {epoch}: {accuracy:.2%} of the test digits are read right")


if __name__ == "__main__":
    from mnist_bp.exercise.tutor import all_equations_pass, mnist

    if all_equations_pass(backprop):
        train(*mnist())
