"""The benchmark is fair only if the baselines do the same work. Nothing here is timed."""

import numpy as np
import pytest
import torch

from benchmarks.measurements import get_factory
from benchmarks.workload import Workload
from mnist_bp import Network
from mnist_bp.core import sweeps


@pytest.mark.parametrize("baseline", ["JAX", "PyTorch by hand", "NumPy by hand", "autograd loop", "plain Lightning"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recipe": "quadrants"},
        {"hidden": "tanh", "output": "softmax"},
        {"hidden": "sigmoid", "cost": "cross-entropy"},
    ],
)
def test_baseline_updates_match_the_core(baseline, options, small_file):
    if baseline == "JAX":
        pytest.importorskip("jax")
    workload = Workload.from_options({"data": str(small_file), **options})
    indices, eta = workload.draw_indices(3), workload.settings.eta
    weights, biases = [torch.tensor(w.T) for w in workload.weights], [*map(torch.tensor, workload.biases)]
    for batch in indices:
        x, y = torch.tensor(workload.x[batch]), torch.tensor(workload.y[batch])
        _, gradients = sweeps.backpropagate(workload.settings.topology, weights, biases, x, y)
        weights = [w - eta * (g + workload.l2_coefficient * w) for w, g in zip(weights, gradients.weights, strict=True)]
        biases = [b - eta * g for b, g in zip(biases, gradients.biases, strict=True)]
    np.testing.assert_allclose(np.asarray(get_factory(baseline, "train")(workload)(indices)), weights[0].T, atol=2e-6)


@pytest.mark.parametrize("baseline", ["JAX", "autograd loop"])
@pytest.mark.parametrize("norm, block", [((), ()), (("norm",), ()), ((), ("res6x3", "globalavgpool"))])
def test_baseline_updates_match_a_convolutional_network(baseline, norm, block, small_file, monkeypatch):
    if baseline == "JAX":  # inside a scan, its CPU convolutions would be far slower than they need be
        monkeypatch.delattr(pytest.importorskip("jax").lax, "scan")
    layers = (784, "conv4x3p1", "avgpool2", *norm, "conv6x3s2", "pool2", *block, 9, *norm, 10)
    workload = Workload.from_options({"data": str(small_file), "layers": layers, "eta": 0.1, "l2": 0})
    network, indices = Network(workload.settings.topology), workload.draw_indices(3)
    for w, initial in zip(network.weights, workload.weights, strict=True):
        w.data = torch.tensor(initial.T)
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    for batch in indices:
        optimizer.zero_grad()
        network.cost(network(torch.tensor(workload.x[batch])), torch.tensor(workload.y[batch])).backward()
        optimizer.step()
    actual = np.asarray(get_factory(baseline, "train")(workload)(indices))
    np.testing.assert_allclose(actual, network.weights[0].detach().T, atol=2e-5)
