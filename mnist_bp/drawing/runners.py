"""The passes of a `Network` and of an ensemble, and the choice of a model's runner."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mnist_bp.core import stack, sweeps
from mnist_bp.core.convolution import AveragePooling, Convolution, Flatten, GlobalAveragePooling, MaxPooling, Unflatten
from mnist_bp.core.layers import Activate, Dense, Dropout, External, Shortcut, Size
from mnist_bp.core.normalisation import BatchNorm, LayerNorm
from mnist_bp.core.sweeps import Tensors
from mnist_bp.drawing.module_runner import ModuleRunner
from mnist_bp.drawing.passes import BackwardPass, Column, ForwardPass, Runner
from mnist_bp.errors import InputError
from mnist_bp.inference.model import Model
from mnist_bp.nn.network import Network

#: The page has formulas for exactly these classes. A subclass may compute anything, so its kind is "custom".
_KINDS = {
    Dense: "dense",
    Convolution: "conv",
    MaxPooling: "pool",
    AveragePooling: "avgpool",
    GlobalAveragePooling: "globalavgpool",
    Shortcut: "res",
    BatchNorm: "norm",
    LayerNorm: "layernorm",
}


class StackRunner(Runner):
    """Runs a `Network` through the core's sweeps."""

    def __init__(self, network: Network) -> None:
        self.topology = topology = network.topology
        self.parameters = {
            layer: {name: tensor.detach().to(torch.float64, copy=True) for name, tensor in tensors.items()}
            for layer, tensors in network.get_tensors().items()
        }
        self._pixels = torch.tensor(topology.pixels or range(topology.input_size))
        self.columns, self._activation_names = [], dict[str, str]()
        items, external_pixels = stack.expand_blocks(topology.layers[1:]), None
        regions = iter(np.split(self._pixels.numpy(), np.cumsum([count for count in topology.external if count])))
        for name, layer in topology.stack.items():
            if type(layer) is Activate:
                self.columns[-1].activation, self._activation_names[self.columns[-1].name] = topology.hidden, name
            elif type(layer) is External:
                external_pixels = next(regions)
            elif type(layer) not in (Unflatten, Flatten, Dropout):  # in evaluation mode, they change no value
                names = [key for key, parameter in layer.parameters().items() if not parameter.running]
                column = Column(name, next(items), _KINDS.get(type(layer), "custom"), layer.outputs, names)
                column.external_pixels, external_pixels = external_pixels, None
                column.kernel_size = layer.windows.kernel_size if type(layer) is Convolution else None
                self.columns.append(column)

    def run_forward(self, parameters: Tensors, x: Tensor) -> ForwardPass:
        topology, names = self.topology, [column.name for column in self.columns]
        forward = sweeps.forward(topology, *sweeps.bind_layer_inputs(topology, parameters, x[:, self._pixels]))

        def run_backward(delta: Tensor) -> BackwardPass:
            backward = sweeps.backward(forward, delta, down_to=sweeps.INPUT)
            assert backward.x is not None
            # A pixel that is an external input of several layers gets the sum of their errors.
            errors = [backward.gradients[name]["x"] for name in topology.get_layer_names(External)]
            pixel_gradient = torch.zeros_like(x).index_add(1, self._pixels, torch.cat(errors or [backward.x], dim=1))
            return BackwardPass([backward.errors[name].T for name in names], backward.gradients, pixel_gradient)

        activations = {name: forward.outputs[activation].T for name, activation in self._activation_names.items()}
        z = [forward.outputs[name].T for name in names]
        return ForwardPass(forward.logits, z, [activations.get(name) for name in names], run_backward)


class EnsembleRunner(Runner):
    """Runs every member. The columns are the first member's, followed by the mean of the members' logits."""

    def __init__(self, members: Sequence[Runner], output_count: int) -> None:
        self._members = members
        self.parameters = _merge_tensors([member.parameters for member in members])
        self.columns = [replace(column, name=f"0/{column.name}") for column in members[0].columns]
        self.columns.append(Column("mean", f"mean of {len(members)}", "mean", Size(1, 1, output_count)))

    def run_forward(self, parameters: Tensors, x: Tensor) -> ForwardPass:
        passes = [
            member.run_forward({layer: parameters[f"{index}/{layer}"] for layer in member.parameters}, x)
            for index, member in enumerate(self._members)
        ]
        logits = torch.stack([forward.logits for forward in passes]).mean(0)

        def run_backward(delta: Tensor) -> BackwardPass:
            deltas, gradients, pixel_gradients = zip(
                *(forward.run_backward(delta / len(passes)) for forward in passes), strict=True
            )
            return BackwardPass([*deltas[0], delta.T], _merge_tensors(gradients), torch.stack(pixel_gradients).sum(0))

        return ForwardPass(logits, [*passes[0].z, logits.T], [*passes[0].a, None], run_backward)


def create_runner(model: Model) -> Runner:
    def create_member_runner(network: Any) -> Runner:
        if type(network).forward is Network.forward:
            return StackRunner(network)
        for dtype in (torch.float64, torch.float32):  # a module may convert its input to float32
            try:
                return ModuleRunner(network, model.transform.sample_shape, dtype)
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
        raise InputError(f"the page cannot run {type(network).__name__} on one image with gradients: {reason}")

    runners = list(map(create_member_runner, model.members))
    output_size = runners[0].columns[-1].size.flat.channels
    return EnsembleRunner(runners, output_size) if len(runners) > 1 else runners[0]


def _merge_tensors(members: Sequence[Tensors]) -> Tensors:
    return {f"{index}/{layer}": tensors for index, member in enumerate(members) for layer, tensors in member.items()}
