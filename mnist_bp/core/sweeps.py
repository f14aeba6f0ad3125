"""The forward and backward passes through a stack without autograd, keeping every layer's values for inspection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mnist_bp.core import equations
from mnist_bp.core.layers import Activate, Dense, Dropout, External
from mnist_bp.core.topology import Topology

#: For each layer's name, its tensors by name: its parameters, and any mask, external inputs or skip connection.
Tensors = Mapping[str, Mapping[str, Tensor]]
INPUT = "input"


@dataclass
class Forward:
    """The result of the forward pass: each layer's input and output, by the layer's name."""

    topology: Topology
    tensors: Tensors
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]

    @property
    def logits(self) -> Tensor:
        """The output layer's z."""
        return next(reversed(self.outputs.values()))

    @property
    def z(self) -> list[Tensor]:
        """The input of each activation, ending with the logits."""
        return [*(self.inputs[name] for name in self.topology.get_layer_names(Activate)), self.logits]

    @property
    def a(self) -> list[Tensor]:
        """The activations of the hidden layers, before dropout."""
        return [self.outputs[name] for name in self.topology.get_layer_names(Activate)]


@dataclass
class Backward:
    """The cost's gradient for each layer's output (`errors`), for its tensors and, if requested, for the input `x`."""

    topology: Topology
    errors: dict[str, Tensor]
    gradients: dict[str, dict[str, Tensor]]
    x: Tensor | None = None

    @property
    def deltas(self) -> list[Tensor]:
        """δ of each layer that has a weight matrix, in the same order as `weights`."""
        return [self.errors[name] for name in self.topology.get_layer_names(Dense)]

    @property
    def weights(self) -> list[Tensor]:
        return [self.gradients[name]["weight"] for name in self.topology.get_layer_names(Dense)]

    @property
    def biases(self) -> list[Tensor]:
        return [
            self.gradients[name]["bias"]
            for name in self.topology.get_layer_names(Dense)
            if "bias" in self.gradients[name]
        ]


def forward(topology: Topology, tensors: Tensors, x: Tensor) -> Forward:
    """Run the stack on `x`, up to the output layer's z."""
    inputs, outputs, tensors = dict[str, Tensor](), {}, dict(tensors)
    for name, layer in topology.stack.items():
        inputs[name] = x
        if name in topology.shortcuts:
            tensors[name] = {"skip": inputs[topology.shortcuts[name]]}
        outputs[name] = x = layer.forward(x, **tensors.get(name, {}))
    return Forward(topology, tensors, inputs, outputs)


def backward(sweep: Forward, delta: Tensor, down_to: str | None = None) -> Backward:
    """Propagate the output layer's `delta` (BP1) down the stack (BP2), and compute the gradients (BP3, BP4).

    It stops at the layer named `down_to`, or at INPUT. The default is the lowest layer with parameters.
    """
    topology, errors, gradients = sweep.topology, {}, {}
    lowest = down_to or topology.lowest_with_parameters
    for name, layer in reversed(topology.stack.items()):
        x, y, tensors = sweep.inputs[name], sweep.outputs[name], sweep.tensors.get(name, {})
        errors[name], gradients[name] = delta, layer.gradients(delta, x, y, **tensors)
        if name == lowest:
            return Backward(topology, errors, gradients)
        delta = layer.backward(delta, x, y, **tensors)
        for shortcut, first_layer in topology.shortcuts.items():
            if first_layer == name:  # x reaches the cost along two paths, whose errors add
                delta = delta + gradients[shortcut]["skip"]
    return Backward(topology, errors, gradients, delta)


def compute_output_error(sweep: Forward, y: Tensor) -> Tensor:
    """Return BP1's δ for targets `y` of shape (m, class_count)."""
    topology = sweep.topology
    return equations.bp1_output_error(topology.cost_function, topology.output_activation, sweep.logits, y)


def backpropagate(
    topology: Topology, weights: Sequence[Tensor], biases: Sequence[Tensor], x: Tensor, y: Tensor
) -> tuple[Forward, Backward]:
    """Run both passes of a perceptron with the textbook's arguments: lists of weights and biases, inputs, targets."""
    parameters = {name: {"weight": w} for name, w in zip(topology.get_layer_names(Dense), weights, strict=True)}
    for layer_tensors, b in zip(parameters.values(), biases, strict=False):
        layer_tensors["bias"] = b
    sweep = forward(topology, *bind_layer_inputs(topology, parameters, x))
    return sweep, backward(sweep, compute_output_error(sweep, y))


def bind_layer_inputs(
    topology: Topology, parameters: Tensors, x: Tensor, masks: Sequence[Tensor] = ()
) -> tuple[Tensors, Tensor]:
    """Return the `tensors` and `x` for `forward`, with dropout `masks` and external inputs bound to their layers."""
    tensors = dict(parameters)
    if masks:
        tensors |= {name: {"mask": mask} for name, mask in zip(topology.get_layer_names(Dropout), masks, strict=True)}
    if topology.external:
        parts = x.split([count for count in topology.external if count], dim=1)
        tensors |= {name: {"x": part} for name, part in zip(topology.get_layer_names(External), parts, strict=True)}
        x = x.new_zeros((len(x), topology.sizes[0]))
    return tensors, x


def normalise_uint8(images: Tensor) -> Tensor:
    """Map uint8 `images` to [0, 1]. Floating-point images are returned unchanged."""
    return images / 255 if images.dtype == torch.uint8 else images
