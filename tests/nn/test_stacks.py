"""Stacks with convolution, pooling and normalisation against torch's layers, and the errors for invalid stacks."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch_layers import RESIDUAL_STACKS, STACKS, compute_reference_logits, create_topology

from mnist_bp import InputError, Network, Topology
from mnist_bp.checking import reference
from mnist_bp.core import sweeps


def create_perturbed_network(topology, coarse=False):
    """No gain is 1 and no bias 0. With `coarse`, weights are quantised so that pools have ties."""
    network, generator = Network(topology, seed=0).double(), torch.Generator().manual_seed(0)
    for tensor in network.state_dict().values():
        tensor += torch.rand(tensor.shape, generator=generator) / 2
        if coarse and tensor.ndim == 2:
            tensor.copy_((tensor * 2).round() / 2)
    return network, generator


def assert_like_torch(topology, samples, training=True, coarse=False):
    network, generator = create_perturbed_network(topology, coarse)
    reference_network = deepcopy(network.train(training))
    x = torch.randn(samples, topology.input_size, dtype=torch.float64, generator=generator)
    x, y = (x.sign() if coarse else x).requires_grad_(), torch.eye(5).double()[torch.arange(samples) % 5]
    norms = [layer for name, layer in topology.stack.items() if name.startswith("norm")]
    if training and any(samples * layer.inputs.positions == 1 for layer in norms):
        with pytest.raises(InputError, match="more than one value per channel"):
            network(x)
        return
    cost, expected = (
        network.cost(network(x), y),
        reference.compute_cost(topology, compute_reference_logits(reference_network, x, training), y),
    )
    gradients = [
        torch.autograd.grad(c, [x, *each.parameters()]) for c, each in ((cost, network), (expected, reference_network))
    ]
    torch.testing.assert_close((cost, gradients[0]), (expected, gradients[1]), rtol=0, atol=1e-10)
    torch.testing.assert_close(network.state_dict(), reference_network.state_dict(), rtol=0, atol=1e-10)


@settings(max_examples=200)
@given(STACKS, st.integers(1, 4), st.booleans())
def test_random_stacks_match_autograd(topology, samples, training):
    assert_like_torch(topology, samples, training)


@settings(max_examples=40)
@given(RESIDUAL_STACKS, st.integers(3, 5), st.booleans())
def test_residual_stacks_match_autograd_with_functions_and_without(topology, samples, training):
    assert_like_torch(topology, samples, training)
    network, generator = create_perturbed_network(topology)
    x = torch.randn(samples, topology.input_size, dtype=torch.float64, generator=generator, requires_grad=True)
    sweep = network.train(training).run_forward_sweep(x)
    backward = sweeps.backward(sweep, torch.ones_like(sweep.logits), sweeps.INPUT)
    expected = torch.autograd.grad(compute_reference_logits(network, x, training).sum(), [x, *network.weights])
    torch.testing.assert_close((backward.x, *backward.weights), expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("pool", ["pool2", "pool3s1", "pool3s2"])
@pytest.mark.parametrize("front", [(), ("conv3x2",)])
@pytest.mark.parametrize("samples", [1, 3])
def test_a_tie_goes_to_the_first_as_in_torch(front, pool, samples):
    assert_like_torch(create_topology((7, 8, 1), (*front, pool, 5)), samples, coarse=True)


def test_second_derivatives_and_forward_mode():
    layers = ("conv2x2p1", "pool2", "norm", "conv2x2s2", "avgpool1", "layernorm", 5)
    network, generator = create_perturbed_network(create_topology((4, 5, 1), layers, hidden="tanh"))
    x = torch.randn(3, 20, dtype=torch.float64, generator=generator, requires_grad=True)
    assert gradcheck(network, x, check_forward_ad=True) and gradgradcheck(network, x)


def test_the_activation_comes_after_any_pool_and_norm():
    topology = Topology((784, "conv16x5", "pool2", "norm", 128, 10))
    kinds = "unflatten conv pool norm activation flatten dense activation dropout dense"
    assert [name.rstrip("12") for name in topology.stack] == kinds.split()
    assert topology.weight_shapes == [(16, 25), (128, 12 * 12 * 16), (10, 128)]
    assert Topology((3072, "conv8x3", 10)).weight_shapes == [(8, 27), (10, 30 * 30 * 8)]


@pytest.mark.parametrize(
    "layers, message",
    [
        ((784, "conv8x5", "pool4", "conv8x7", 10), "conv8x7.* 7 x 7 kernel is larger.* is 6 x 6 with 8 channels"),
        ((784, 100, "pool2", 10), "pool2.* 2 x 2 kernel is larger.* is 1 x 1 with 100 channels"),
        ((784, "conv8", 10), "'conv8' in `layers`: expected conv<channels>x<kernel_size>"),
        ((784, "pool2p1", 10), "'pool2p1' in `layers`: expected pool<kernel_size>"),
        ((784, "norm2", 10), "'norm2' in `layers`: expected norm$"),
        ((784, "conv8x3s0", 10), "conv8x3s0.* at least 1"),
        ((784, "conv8x3p3", 10), "conv8x3p3.* padding must be less"),
        ((784, "conv8x3", "res16x3", 10), "'res16x3'.* 26 x 26 with 8 channels; put conv16x3p1 before it"),
        ((784, "conv8x3", "res8x2", 10), "'res8x2' in `layers`: expected res<channels>x<kernel_size> with an odd"),
        ((784, "conv8x3", "res8x3s2", 10), "'res8x3s2' in `layers`: expected res<channels>"),
        ((784, "res", 10), "'res' in `layers`: expected res<channels>"),
        ((784, "globalavgpool2", 10), "'globalavgpool2' in `layers`: expected globalavgpool, with no size"),
        ((784, "conv0x3", 10), "positive sizes"),
        ((784, "maxpool2", 10), "one of a size, conv, pool.*'maxpool2'"),
        ((784, 10, "norm"), "end with a size"),
        ((600, "conv8x3", 10), "600 inputs are not a square image"),
    ],
)
def test_an_invalid_stack_is_refused_with_the_layers_name(layers, message):
    with pytest.raises(InputError, match=message):
        Network(Topology(layers))
