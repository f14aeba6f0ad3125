"""A model as an `nn.Sequential` of torch's own modules."""

from copy import deepcopy
from io import BytesIO
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mnist_bp.core import activations, convolution, layers, normalisation
from mnist_bp.inference.export.weights import (
    OUTPUT_SCALING,
    SCALING,
    create_unsupported_error,
    describe_columns,
    describe_outputs,
    describe_scaling,
    get_export_arrays,
    get_export_dtype,
    list_members,
)
from mnist_bp.inference.predictor import Predictor
from mnist_bp.nn.ensemble import Ensemble
from mnist_bp.support.notices import notify

_ACTIVATIONS: dict[type, type[nn.Module]] = {
    activations.ReLU: nn.ReLU,
    activations.Sigmoid: nn.Sigmoid,
    activations.Tanh: nn.Tanh,
    activations.LeakyReLU: nn.LeakyReLU,
    activations.GELU: nn.GELU,
    activations.SiLU: nn.SiLU,
}
_TORCH_NAMES = {"gain": "weight", "shift": "bias", "mean": "running_mean", "variance": "running_var"}


class _CustomActivation(nn.Module):
    def __init__(self, f: activations.Activation) -> None:
        super().__init__()
        self.forward = f.__call__


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + x


class _UserModule(nn.Module):
    """Runs a copy of a user's module on flat rows, in its own dtype."""

    def __init__(self, model: Predictor) -> None:
        super().__init__()
        self.module, self.sample_shape = deepcopy(model.network).cpu(), model.transform.sample_shape
        self.dtype = next((x.dtype for x in self.module.parameters() if x.is_floating_point()), torch.float32)

    def forward(self, rows: Tensor) -> Tensor:
        outputs = self.module(rows.to(self.dtype).unflatten(1, self.sample_shape))
        return outputs.reshape(rows.shape[0], -1).to(rows.dtype)


def get_torch_dtype(model: Predictor) -> torch.dtype:
    return torch.float64 if get_export_dtype(model) is np.float64 else torch.float32


def to_sequential(model: Predictor) -> nn.Sequential:
    """Return a module in evaluation mode from n x inputs, in the training data's units, to the logits or values."""
    arrays = get_export_arrays(model)
    modules = [_create_affine(model, **arrays[SCALING])] if SCALING in arrays else []
    members = [_create_layers(each) if model.has_topology else [_UserModule(each)] for each in list_members(model)]
    modules += [Ensemble(nn.Sequential(*member) for member in members)] if len(members) > 1 else members[0]
    if not model.classes and model.output_name != "linear":
        modules.append(_create_activation(model.output_activation))
    if scaling := arrays.get(OUTPUT_SCALING):
        modules.append(_create_affine(model, np.zeros(1), scaling["scale"], scaling["offset"]))
    sequential = nn.Sequential(*modules).eval()
    if (fill := describe_columns(model).get("fill")) is not None:
        sequential.register_buffer("fill", torch.from_numpy(fill), persistent=False)
    if not model.transform.takes_pixels or get_export_dtype(model) is np.float64:
        sequential.register_forward_pre_hook(_prepare_rows)
    return sequential


def _create_affine(model: Predictor, offset: NDArray, gain: NDArray, shift: NDArray | float = 0.0) -> nn.Module:
    """Return (x − offset) · gain + shift as a batch normalisation."""
    norm: Any = nn.BatchNorm1d(len(gain), dtype=get_torch_dtype(model))
    for tensor, value in ((norm.running_mean, offset), (norm.weight, gain * (1 + norm.eps) ** 0.5), (norm.bias, shift)):
        tensor.detach().copy_(torch.as_tensor(value))
    return norm


def _create_activation(f: activations.Activation) -> nn.Module:
    return _ACTIVATIONS[type(f)]() if type(f) in _ACTIVATIONS else _CustomActivation(f)


def _create_layers(model: Predictor) -> list[nn.Module]:
    topology, arrays, modules = model.topology, get_export_arrays(model), list[nn.Module]()
    if topology.external:
        raise create_unsupported_error(
            ".pt", "external inputs, which an nn.Sequential cannot take", ".onnx, .mat or .npz"
        )
    dtype, is_planar, module_indices = get_torch_dtype(model), False, dict[str, int]()
    for name, layer in topology.stack.items():
        module_indices[name] = len(modules)
        if name in topology.shortcuts:
            start = module_indices[topology.shortcuts[name]]
            modules[start:] = [_Residual(*modules[start:])]
        layer_arrays = {
            _TORCH_NAMES.get(key, key): torch.from_numpy(array) for key, array in arrays.get(name, {}).items()
        }
        if type(layer) is layers.Dense and is_planar:
            modules.append(nn.Flatten())
        is_planar = isinstance(layer, convolution.Unflatten) or (is_planar and type(layer) is not layers.Dense)
        with torch.random.fork_rng([]):  # initialisation must not advance the global RNG
            module = _create_module(name, layer, "bias" in layer_arrays, is_planar)
        if module is not None:
            module.to(dtype).load_state_dict(module.state_dict() | layer_arrays)
            modules.append(module)
    return modules


def _prepare_rows(sequential: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    """Cast rows to the weights' dtype, and replace NaN with `sequential.fill` if there is one."""
    rows = arguments[0].to(next(sequential.parameters()).dtype)
    return torch.where(rows.isnan(), sequential.get_buffer("fill"), rows) if hasattr(sequential, "fill") else rows


def write_state_dict(model: Predictor, file: BytesIO) -> None:
    """Write the state dict of `to_sequential`, or of a user's own module.

    Descriptions go into its metadata, since `load_state_dict` refuses additional keys.
    """
    metadata, scaling = describe_outputs(model) | describe_columns(model), describe_scaling(get_export_arrays(model))
    if model.has_topology:
        state_dict: Any = to_sequential(model).state_dict()
    else:
        state_dict = deepcopy(model.network).cpu().state_dict()
        metadata |= scaling
    state_dict._metadata[""] |= {name: np.asarray(values).tolist() for name, values in metadata.items()}
    torch.save(state_dict, file)
    if scaling and not model.has_topology:
        notify(f"This state dict needs the {', '.join(scaling)} in its metadata; .pt2 and .onnx files apply them")
    elif get_export_dtype(model) is np.float64:
        notify("A column needs float64: call `double()` on the modules before you load this state dict")


def _create_module(name: str, layer: layers.Layer, bias: bool, is_planar: bool) -> nn.Module | None:
    if not type(layer).__module__.startswith("mnist_bp.core"):
        raise create_unsupported_error(".pt", f"the layer {name!r}, which is your own")
    match layer:
        case convolution.Convolution(windows=windows):
            return nn.Conv2d(
                layer.units, layer.outputs.channels, windows.kernel_size, windows.stride, windows.padding, bias=bias
            )
        case layers.Dense():
            return nn.Linear(layer.units, layer.outputs.channels, bias)
        case layers.Activate(f=f):
            return _create_activation(f)
        case convolution.Pooling(windows=windows):
            module_class = nn.MaxPool2d if isinstance(layer, convolution.MaxPooling) else nn.AvgPool2d
            return module_class(windows.kernel_size, windows.stride)
        case convolution.GlobalAveragePooling() if is_planar:
            return nn.AdaptiveAvgPool2d(1)
        case normalisation.BatchNorm():
            return (nn.BatchNorm2d if is_planar else nn.BatchNorm1d)(layer.units)
        case normalisation.LayerNorm():
            return nn.GroupNorm(1, layer.units) if is_planar else nn.LayerNorm(layer.units)
        case convolution.Unflatten(outputs=size):
            return nn.Unflatten(1, (size.channels, size.height, size.width))
    return None  # dropout does nothing outside training, and flattening comes with the next dense layer
