"""Baselines on built-in autograd: a plain loop, and the same under `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.workload import IMAGE_SIDE, Array, TrainFunction, Workload, compute_kept_pixels
from mnist_bp.core.convolution import Convolution, Flatten, GlobalAveragePooling, MaxPooling, Pooling, Unflatten
from mnist_bp.core.layers import Activate, Dense, Shortcut
from mnist_bp.core.normalisation import BatchNorm


class RandomDistortion(nn.Module):
    """Affine and elastic distortion and flips in one `grid_sample`, then erasing.

    Two small matmuls blur the elastic field.
    """

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.elastic_scale, self.settings = workload.elastic_scale, workload.settings
        self.blur, self.base_grid, self.affine_ranges = (
            nn.Buffer(torch.from_numpy(constant)) for constant in workload.get_distortion_constants()
        )

    def forward(self, x: Tensor) -> Tensor:
        m, side = len(x), IMAGE_SIDE
        angle, zoom_x, zoom_y, shear, shift_x, shift_y = x.new_empty(6, m).uniform_(-1, 1) * self.affine_ranges
        cos, sin = angle.cos(), angle.sin()
        theta = torch.stack([cos + zoom_x, shear - sin, shift_x, sin, cos + zoom_y, shift_y], 1).view(m, 2, 3)
        if self.settings.flip:
            theta[:, 0] *= torch.where(x.new_empty(m, 1).uniform_() < 0.5, -1, 1)
        grid = theta @ self.base_grid
        if self.elastic_scale:
            noise = x.new_empty(2 * m * side, side).uniform_(-1, 1)
            field = ((noise @ self.blur.T).view(-1, side, side).mT.reshape(-1, side) @ self.blur.T).view(m, 2, -1)
            grid = torch.add(grid, field, alpha=self.elastic_scale)
        images, grid = x.view(m, 1, side, side), grid.mT.reshape(m, side, side, 2)
        x = functional.grid_sample(images, grid, padding_mode="border", align_corners=True).flatten(1)
        if self.settings.erase:
            x = x * compute_kept_pixels(x.new_empty(4, m, 1).uniform_(), self.base_grid, self.settings.erase)
        return x


class Model(nn.Module):
    weights: nn.ParameterList
    #: Biases, and the other parameters without weight decay.
    biases: nn.ParameterList

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.workload, self.settings = workload, workload.settings
        self.x, self.y = nn.Buffer(torch.from_numpy(workload.x)), nn.Buffer(torch.from_numpy(workload.y))
        self.distortion = RandomDistortion(workload)

    def get_first_weights(self) -> Tensor:
        """Return the first weight matrix, of shape (in_features, out_features)."""
        w = self.weights[0].detach().cpu()
        return (w.permute(0, 2, 3, 1).flatten(1) if w.ndim == 4 else w).T

    def load_samples(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the augmented images and the targets at `indices`."""
        x = self.x.index_select(0, indices)
        if self.settings.distorts:
            x = self.distortion(x)
        if self.settings.input_dropout:
            x = functional.dropout(x, self.settings.input_dropout)
        return x, self.y.index_select(0, indices)

    def compute_indexed_cost(self, indices: Tensor) -> Tensor:
        return self.compute_cost(*self.load_samples(indices))

    def compute_cost(self, x: Tensor, y: Tensor) -> Tensor:
        settings = self.settings
        with torch.autocast(x.device.type, torch.bfloat16, settings.precision == "bf16", cache_enabled=False):
            z = self(x).float()
        if settings.cost == "quadratic":
            a = z.sigmoid() if settings.output == "sigmoid" else z.softmax(1)
            return functional.mse_loss(a, y, reduction="sum") / (2 * len(y))
        if settings.output == "softmax":
            return functional.cross_entropy(z, y, label_smoothing=settings.label_smoothing)
        return functional.binary_cross_entropy_with_logits(z, y, reduction="sum") / len(y)

    def build_optimizer(self) -> torch.optim.Optimizer:
        settings = self.settings
        # The fused SGD has no decoupled decay. This L2 term has the same steady-state effect, without another pass.
        decay = self.workload.l2_coefficient + settings.weight_decay * (1 - settings.momentum)
        groups = [{"params": self.weights, "weight_decay": decay}, {"params": self.biases, "weight_decay": 0}]
        return torch.optim.SGD(groups, settings.eta, settings.momentum, nesterov=settings.nesterov, fused=True)


class Perceptron(Model):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.weights = nn.ParameterList(torch.tensor(w.T).contiguous() for w in workload.weights)
        self.biases = nn.ParameterList(map(torch.tensor, workload.biases))
        self.to("cuda" if workload.settings.gpus else "cpu")
        # A plain list is faster to iterate than a ParameterList.
        self.layers = list(zip(self.weights, self.biases or [None] * len(self.weights), strict=True))

    def forward(self, x: Tensor) -> Tensor:
        z = x
        for k, (w, b) in enumerate(self.layers):
            a = getattr(torch, self.settings.hidden)(z) if k else x
            z = functional.linear(self.workload.get_layer_input(k, x, a, torch.cat), w, b)
        return z


class Stack(Model):
    """Convolution, pooling and batch normalisation, with the channels last in memory."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        device, self.layers = "cuda" if workload.settings.gpus else "cpu", []
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        self.to(device)
        for layer, arrays in zip(
            workload.settings.topology.stack.values(), workload.get_parameters().values(), strict=True
        ):
            tensors = {name: torch.tensor(array.T, device=device).contiguous() for name, array in arrays.items()}
            if isinstance(layer, Convolution):
                side = layer.windows.kernel_size
                tensors["weight"] = tensors["weight"].view(-1, side, side, layer.units).permute(0, 3, 1, 2)
            for name in (name for name in tensors if not layer.parameters()[name].running):
                tensors[name] = nn.Parameter(tensors[name])
                (self.weights if name == "weight" else self.biases).append(tensors[name])
            self.layers.append((layer, tensors))

    def forward(self, x: Tensor) -> Tensor:
        convolution_inputs = []
        for layer, tensors in self.layers:
            if isinstance(layer, Unflatten):
                x = x.view(-1, *layer.outputs).permute(0, 3, 1, 2)  # the benchmark's images are grey
            elif isinstance(layer, Convolution):
                convolution_inputs.append(x)
                x = functional.conv2d(
                    x, tensors["weight"], tensors.get("bias"), layer.windows.stride, layer.windows.padding
                )
            elif isinstance(layer, Pooling):
                pool = functional.max_pool2d if isinstance(layer, MaxPooling) else functional.avg_pool2d
                x = pool(x, layer.windows.kernel_size, layer.windows.stride)
            elif isinstance(layer, GlobalAveragePooling):
                x = x.mean((2, 3))
            elif isinstance(layer, Shortcut):
                x = x + convolution_inputs[-2]
            elif isinstance(layer, BatchNorm):
                x = functional.batch_norm(
                    x, tensors["mean"], tensors["variance"], tensors["gain"], tensors["shift"], self.training
                )
            elif isinstance(layer, Flatten):
                x = x.permute(0, 2, 3, 1).flatten(1)
            elif isinstance(layer, Dense):
                x = functional.linear(x.flatten(1), tensors["weight"], tensors.get("bias"))
            elif isinstance(layer, Activate):
                x = getattr(torch, self.settings.hidden)(x)
        return x


def build_model(workload: Workload) -> Model:
    return Perceptron(workload) if workload.settings.topology.is_perceptron else Stack(workload)


def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    torch.compiler.reset()  # otherwise it reaches its recompilation limit after a few networks
    return torch.compile(function, mode="reduce-overhead", dynamic=False)


def build_autograd_loop(workload: Workload, compiled: bool = False) -> TrainFunction:
    model = build_model(workload)
    optimizer, cost = (
        model.build_optimizer(),
        _compile(model.compute_indexed_cost) if compiled else model.compute_indexed_cost,
    )

    def train(indices: Array) -> Any:
        for batch in torch.from_numpy(indices):
            optimizer.zero_grad()
            cost(batch).backward()
            optimizer.step()
        return model.get_first_weights()

    return train


def build_compiled_loop(workload: Workload) -> TrainFunction:
    return build_autograd_loop(workload, compiled=True)


def build_classifier(workload: Workload, images: Array, compiled: bool = False) -> Callable[[], Any]:
    model, batches = build_model(workload).eval(), torch.from_numpy(images).split(workload.inference_batch_size)
    forward = _compile(model) if compiled else model
    return torch.inference_mode()(lambda: [forward(batch).argmax(1) for batch in batches])


def build_compiled_classifier(workload: Workload, images: Array) -> Callable[[], Any]:
    return build_classifier(workload, images, compiled=True)
