"""The module that `Network` uses for each `Layer` of a topology's stack.

Between these modules, images have shape (m, channels, height, width) and channels-last memory. Anything with a single
position has shape (m, units).
"""

from collections.abc import Callable, KeysView
from typing import Any

import torch
from torch import Tensor, nn

from mnist_bp.core import activations, convolution, layers, normalisation
from mnist_bp.core.initialisation import INITIALISATIONS
from mnist_bp.core.layers import Layer
from mnist_bp.core.windows import to_images, to_rows
from mnist_bp.nn import functions, modules
from mnist_bp.nn.function_base import BackpropFunction


class LayerFunction(BackpropFunction):
    """The Function of any `Layer`, such as a user's: it calls that layer's `forward`, `backward` and `gradients`."""

    @staticmethod
    def forward(ctx: Any, layer: Layer, names: KeysView[str], x: Tensor, *tensors: Tensor) -> Tensor:
        y = layer.forward(x, **dict(zip(names, tensors, strict=True))).detach()  # it may be x, or a view of x
        device = x.device.type
        ctx.layer, ctx.names = layer, list(names)
        ctx.autocast = {"dtype": torch.get_autocast_dtype(device), "enabled": torch.is_autocast_enabled(device)}
        ctx.save_for_backward(x, y, *tensors)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> functions.Gradients:
        x, y, *tensors = ctx.saved_tensors
        named = dict(zip(ctx.names, tensors, strict=True))
        _, _, needs_x, *needs_tensors = ctx.needs_input_grad
        with torch.autocast(x.device.type, cache_enabled=False, **ctx.autocast):  # as in the forward pass
            gradients = ctx.layer.gradients(gradient, x, y, **named) if any(needs_tensors) else {}
            x_gradient = ctx.layer.backward(gradient, x, y, **named) if needs_x else None
        return None, None, x_gradient, *map(gradients.get, named)


class LayerModule(nn.Module):
    """The module of any `Layer`. It has the tensors that the layer declares as attributes of the same names."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, /, **extra_inputs: Tensor) -> Tensor:
        y = self.transform_rows(to_rows(x), **extra_inputs)
        size = self.layer.outputs
        return to_images(y, size[:2]) if size.positions > 1 else y

    def transform_rows(self, rows: Tensor, /, **extra_inputs: Tensor) -> Tensor:
        tensors = get_layer_tensors(self, self.layer, self.training) | extra_inputs
        y = LayerFunction.apply(self.layer, tensors.keys(), rows, *tensors.values())
        if self.training and (average := next(self.buffers(recurse=False), None)) is not None:
            with torch.no_grad():
                for name, value in self.layer.statistics(rows.detach().to(average.dtype)).items():
                    normalisation.update_running_average(getattr(self, name), value)
        return y

    def extra_repr(self) -> str:
        shapes = (f"{name}={declared.shape}" for name, declared in self.layer.parameters().items())
        return ", ".join([type(self.layer).__name__, *shapes])


class StackActivation(LayerModule):
    """Any element-wise activation. On images it runs on rows, whose element order the fused engine keeps."""

    def transform_rows(self, rows: Tensor, /, **_: Tensor) -> Tensor:
        return functions.ActivationFunction.apply(rows, self.layer.f)


class StackConv2d(LayerModule):
    """`Conv2d` with `weight` stored as the matrix W: one filter per row, in (height, width, channel) order."""

    def transform_rows(self, rows: Tensor, /, **_: Tensor) -> Tensor:
        tensors, geometry = get_layer_tensors(self, self.layer), self.layer.windows.geometry
        images, filters = (
            to_images(rows, self.layer.inputs[:2]),
            convolution.unflatten_filters(tensors["weight"], geometry),
        )
        return to_rows(functions.Conv2dFunction.apply(images, filters, tensors.get("bias"), geometry))


class StackBatchNorm(LayerModule):
    """`BatchNorm1d` or `BatchNorm2d` with the tensors `gain`, `shift`, `mean` and `variance`."""

    def transform_rows(self, rows: Tensor, /, **_: Tensor) -> Tensor:
        options = self.training, normalisation.MOMENTUM, normalisation.EPSILON
        return functions.BatchNormFunction.apply(rows, self.mean, self.variance, self.gain, self.shift, *options)


class StackLayerNorm(LayerModule):
    """`LayerNorm` over all positions and channels, with one `gain` and `shift` per channel."""

    def transform_rows(self, rows: Tensor, /, **_: Tensor) -> Tensor:
        samples = self.layer.group_by_sample(rows)
        return functions.LayerNormFunction.apply(samples, self.gain, self.shift, normalisation.EPSILON).flatten(0, 1)


class StackShortcut(LayerModule):
    """The sum at the end of a residual block. Autograd adds the two errors of the block's input."""

    def forward(self, x: Tensor, skip: Tensor, /) -> Tensor:  # type: ignore[override]
        return super().forward(x, skip=to_rows(skip))


# These tables are looked up by exact type, since a subclass may compute anything.
_ACTIVATION_MODULES: dict[type, Callable[[Any], nn.Module]] = {
    activations.ReLU: lambda f: modules.ReLU(),
    activations.LeakyReLU: lambda f: modules.LeakyReLU(f.slope),
    activations.Sigmoid: lambda f: modules.Sigmoid(),
    activations.Tanh: lambda f: modules.Tanh(),
    activations.GELU: lambda f: modules.GELU(),
    activations.SiLU: lambda f: modules.SiLU(),
}
_POOLING_MODULES: dict[type, Callable[[int, int], nn.Module]] = {
    convolution.MaxPooling: modules.MaxPool2d,
    convolution.AveragePooling: modules.AvgPool2d,
}
_STACK_MODULES: dict[type, type[LayerModule]] = {
    layers.Activate: StackActivation,
    layers.Shortcut: StackShortcut,
    convolution.Convolution: StackConv2d,
    normalisation.BatchNorm: StackBatchNorm,
    normalisation.LayerNorm: StackLayerNorm,
}


def create_module(layer: Layer, init: str, generator: torch.Generator | None) -> nn.Module:
    """Return the module of `layer`, with weight matrices drawn from `generator` by the initialisation `init`."""
    module = _create_uninitialised_module(layer)
    for name, (shape, start, running) in layer.parameters().items():
        values = torch.empty(shape)
        values = INITIALISATIONS[init](values, generator) if start is None else values.fill_(start)
        if running:
            module.register_buffer(name, values)
        else:
            module.register_parameter(name, nn.Parameter(values))
    return module


def get_layer_tensors(module: nn.Module, layer: Layer, training: bool = False) -> dict[str, Tensor]:
    """Return the tensors that the methods of `layer` take. With `training`, running averages are left out."""
    names = (name for name, declared in layer.parameters().items() if not (training and declared.running))
    return {name: getattr(module, name) for name in names}


def _create_uninitialised_module(layer: Any) -> nn.Module:
    kind, outputs_images = type(layer), layer.outputs.positions > 1
    if kind is layers.Dense:
        with torch.random.fork_rng(devices=[]):  # the constructor draws weights, which `create_module` replaces
            return modules.Linear(layer.units, layer.outputs.channels, layer.biases, device="cpu")
    if kind is layers.Dropout:
        return modules.Dropout(p=0.0)  # `Network.forward` passes the masks
    if kind is layers.Activate and type(layer.f) in _ACTIVATION_MODULES and not outputs_images:
        return _ACTIVATION_MODULES[type(layer.f)](layer.f)
    if kind in _POOLING_MODULES and outputs_images:
        return _POOLING_MODULES[kind](layer.windows.kernel_size, layer.windows.stride)
    return _STACK_MODULES.get(kind, LayerModule)(layer)
