"""A topology as an `nn.Module`, for any training loop and any optimiser."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mnist_bp.core import sweeps
from mnist_bp.core.layers import Dense
from mnist_bp.core.topology import Topology
from mnist_bp.errors import InputError
from mnist_bp.nn.costs import compute_cost
from mnist_bp.nn.functions import OutputActivationFunction
from mnist_bp.nn.stack_modules import create_module, get_layer_tensors

#: A network's state dict.
Weights = dict[str, Tensor]


class Network(nn.Module):
    """A network whose gradients come from the four equations.

    `layers` has a module for each layer of the topology's stack, such as `layers.dense1` and `layers.activation1`.
    Without a `seed`, the initial weights come from torch's global generator.
    """

    def __init__(self, topology: Topology, init: str = "fan-in", seed: int | None = None) -> None:
        super().__init__()
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        self.topology = topology
        self.layers: Any = nn.ModuleDict(
            {name: create_module(layer, init, generator) for name, layer in topology.stack.items()}
        )
        self.pixels: Tensor | None
        self.register_buffer("pixels", torch.tensor(topology.pixels) if topology.pixels else None, persistent=False)

    @classmethod
    def from_weights(cls, topology: Topology, weights: Mapping[str, Tensor]) -> "Network":
        """Return a network in eval mode with a copy of the state dict `weights`, without using the global RNG."""
        network = cls(topology, seed=0)
        network.load_state_dict(weights)
        return network.eval()

    def forward(self, x: Tensor | Sequence[Tensor], masks: Sequence[Tensor] = ()) -> Tensor:
        """Return the output layer's z (the logits) for m images, or for a list of each layer's external inputs.

        `masks` is empty, or has a dropout mask for each hidden dense layer.
        """
        extra_inputs, a = sweeps.bind_layer_inputs(self.topology, {}, self._prepare_inputs(x), masks)
        shortcuts, block_inputs = self.topology.shortcuts, {}
        for name, module in self.layers.items():
            if name in shortcuts.values():
                block_inputs[name] = a
            if name in shortcuts:
                a = module(a, block_inputs.pop(shortcuts[name]))
            else:
                a = module(a, **extra_inputs[name]) if name in extra_inputs else module(a)
        return a

    def activate(self, z: Tensor) -> Tensor:
        """Return the output layer's a."""
        return OutputActivationFunction.apply(z, self.topology.output_activation)

    def cost(self, z: Tensor, y: Tensor, label_smoothing: float = 0.0, class_weights: Tensor | None = None) -> Tensor:
        """Return the mean cost of logits `z` for m class indices or for targets of shape (m, class_count).

        `class_weights`, of shape (class_count,), scales each sample's cost by the weight of its class.
        """
        topology = self.topology
        return compute_cost(topology.cost_function, topology.output_activation, z, y, label_smoothing, class_weights)

    @property
    def weights(self) -> tuple[Tensor, ...]:
        """The weight matrices, each of shape (outputs, inputs) as in `nn.Linear`."""
        return tuple(self.layers[name].weight for name in self.topology.get_layer_names(Dense))

    @property
    def biases(self) -> tuple[Tensor, ...]:
        biases = (getattr(self.layers[name], "bias", None) for name in self.topology.get_layer_names(Dense))
        return tuple(bias for bias in biases if bias is not None)

    def get_tensors(self, training: bool = False) -> dict[str, dict[str, Tensor]]:
        """Return each layer's tensors as `sweeps` takes them. With `training`, running averages are left out."""
        layers = ((name, layer) for name, layer in self.topology.stack.items() if layer.parameters())
        return {name: get_layer_tensors(self.layers[name], layer, training) for name, layer in layers}

    @torch.no_grad()
    def run_forward_sweep(self, x: Tensor, masks: Sequence[Tensor] = ()) -> sweeps.Forward:
        """Run the forward pass without autograd or hooks, and return every layer's values for `sweeps.backward`."""
        tensors, a = sweeps.bind_layer_inputs(
            self.topology, self.get_tensors(self.training), self._prepare_inputs(x), masks
        )
        return sweeps.forward(self.topology, tensors, a)

    def reorder_pixels(self, images: Tensor) -> Tensor:
        """Reorder the columns of flattened `images` by the topology's `pixels`."""
        if not self.topology.pixels:
            return images
        assert self.pixels is not None
        return images.gather(1, self.pixels.to(images.device).expand(len(images), -1))

    def _prepare_inputs(self, x: Tensor | Sequence[Tensor]) -> Tensor:
        x = self.reorder_pixels(x.flatten(1)) if isinstance(x, Tensor) else torch.cat(list(x), dim=1)
        if x.shape[1] != (expected := self.topology.input_size):
            raise InputError(
                f"The network expects {expected} inputs per sample, as `layers` specifies, got {x.shape[1]}"
            )
        return sweeps.normalise_uint8(x)

    def extra_repr(self) -> str:
        topology = self.topology
        return f"layers={topology.layers}, hidden={topology.hidden}, output={topology.output}, cost={topology.cost}"
