"""`check` on stacks with the package's further layers, and with a user's own."""

import pytest

from mnist_bp import check_gradients
from mnist_bp.cli import main
from mnist_bp.core import activations, convolution, layers, normalisation

LAYERS = (64, "conv3x3p1", "pool2", "norm", "conv4x2", "avgpool2s1", "layernorm", 6, "gain", 3)


@pytest.mark.parametrize("seed", range(3))
def test_correct_layers_pass(gain, seed):
    assert check_gradients(layers=LAYERS, seed=seed)
    assert check_gradients(layers=(2, 4, "gain", 3), external=(3, 2), seed=seed)


def test_a_residual_stack_passes_and_a_faulty_shortcut_is_named(monkeypatch):
    stack = 36, "conv3x3", "res3x3", "globalavgpool", 4
    assert check_gradients(layers=stack)
    monkeypatch.setattr(layers.Shortcut, "gradients", lambda self, gradient, x, y, skip: {"skip": 0 * gradient})
    assert {fault.layer for fault in check_gradients(layers=stack).faults} == {"res1"}


def test_the_command_takes_the_notation():
    assert main(["check", "--layers", "784,conv16x5,pool2,norm,128,10"]) == 0


def test_a_fault_is_attributed_to_its_layer(gain, monkeypatch):
    correct = convolution.spread_error_evenly
    for owner, name, wrong, expected_layers in (
        (gain, "backward", lambda self, gradient, x, y, gain: gradient, {"gain1"}),  # right while the gain is 1
        (gain, "gradients", lambda self, gradient, x, y, gain: {"gain": gradient.sum(0)}, {"gain1"}),
        (convolution, "spread_error_evenly", lambda *args: 4 * correct(*args), {"avgpool1"}),
        (normalisation, "compute_standardisation_error", lambda g, x, axes, eps: g, {"norm1", "layernorm1"}),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, wrong)
            assert {fault.layer for fault in check_gradients(layers=LAYERS).faults} == expected_layers


def test_an_activation_of_ones_own_may_take_a_known_name(monkeypatch):
    class Steeper(activations.LeakyReLU):
        slope = 0.2

    monkeypatch.setitem(activations.HIDDEN_ACTIVATIONS, "leaky-relu", Steeper())
    assert check_gradients(layers=(6, 5, 3), hidden="leaky-relu")
