"""The settings, data and initial weights that every baseline trains on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from math import radians
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mnist_bp.config.recipes import Options, create_settings
from mnist_bp.config.settings import Settings
from mnist_bp.core.schedules import compute_learning_rates
from mnist_bp.data.dataset import Dataset
from mnist_bp.data.loading import load_dataset
from mnist_bp.training.defaults import resolve_defaults

IMAGE_SIDE = 28

Array = NDArray[Any]
#: Takes sample indices of shape (step_count, batch_size), trains synchronously, and returns the first weight matrix,
#: of shape (in_features, out_features).
TrainFunction = Callable[[Array], Any]


@dataclass
class Workload:
    """Baselines get float32 data and pre-drawn sample indices. mnist-bp's time includes producing both."""

    settings: Settings
    x: Array  # pixels are in the network's input order
    y: Array  # one-hot
    weights: list[Array]  # each (in_features, out_features)
    biases: list[Array]

    @classmethod
    def from_options(cls, options: Options) -> "Workload":
        settings = create_settings(options)
        data = get_dataset(settings.data, settings.validation, settings.train_size)
        settings, rng = resolve_defaults(settings, options, data), np.random.default_rng(0)
        # Without fast bf16, a baseline is far quicker in float32.
        if settings.precision == "bf16" and not settings.gpus:
            import torch

            from mnist_bp.training.precision import resolve_precision

            precision = resolve_precision(torch.device("cpu"), replace(settings, engine="function"))
            settings = replace(settings, precision=precision)
        images = data.train.images[:, list(settings.pixels)] if settings.pixels else data.train.images
        shapes = settings.topology.weight_shapes
        return cls(
            settings,
            np.divide(images, 255, dtype=np.float32, order="C"),
            np.eye(len(data.classes), dtype=np.float32)[data.train.labels],
            [rng.normal(0, n**-0.5, (n, m)).astype(np.float32) for m, n in shapes],
            [np.zeros(m, np.float32) for m, _ in shapes if settings.biases],
        )

    def get_parameters(self) -> dict[str, dict[str, Array]]:
        """Return the initial parameters by layer and name. Filters and images flatten as (height, width, channels)."""
        weights = iter(self.weights)
        return {
            layer_name: {
                name: next(weights) if fill_value is None else np.full(shape, fill_value, np.float32)
                for name, (shape, fill_value, _) in layer.parameters().items()
            }
            for layer_name, layer in self.settings.topology.stack.items()
        }

    @property
    def l2_coefficient(self) -> float:
        return self.settings.l2 / len(self.x)

    @property
    def inference_batch_size(self) -> int:
        """Convolutions are fastest on batches that fit in the CPU's caches."""
        return 10_000 if self.settings.topology.is_perceptron else 100

    def draw_indices(self, step_count: int) -> Array:
        return np.random.default_rng(step_count).integers(len(self.x), size=(step_count, self.settings.batch_size))

    def get_learning_rates(self, first_step: int, step_count: int) -> Array:
        """Return η at each of these steps of the recipe's schedule."""
        import torch  # only the GPU baselines follow the schedule, so the others need not wait for this

        settings, steps = self.settings, torch.arange(first_step, first_step + step_count)
        total_steps = settings.count_steps(len(self.x))
        return compute_learning_rates(settings.eta, settings.schedule, settings.warmup, steps, total_steps).numpy()

    @property
    def elastic_scale(self) -> float:
        """α, in coordinates that span the image from -1 to 1."""
        return 2 * self.settings.elastic / IMAGE_SIDE

    def get_distortion_constants(self) -> tuple[Array, ...]:
        """Return the blur matrix, each pixel's coordinates (x, y, 1), and the six affine parameters' ranges."""
        settings, side = self.settings, IMAGE_SIDE
        position, axis = np.arange(side), np.linspace(-1, 1, side)
        blur = np.exp(-((position - position[:, None]) ** 2) / (2 * settings.elastic_sigma**2))
        base_grid = np.stack([np.tile(axis, side), axis.repeat(side), np.ones(side * side)])
        ranges = [radians(settings.rotation), *[settings.zoom] * 2, settings.shear, *[2 * settings.shift / side] * 2]
        constants = blur / blur.sum(1, keepdims=True), base_grid, np.array(ranges)[:, None]
        return tuple(constant.astype(np.float32) for constant in constants)

    def get_layer_input(self, k: int, x: Any, a: Any, concatenate: Callable[[list[Any], int], Any]) -> Any:
        """Return the input of weight matrix `k`: its external inputs from `x`, then the activations `a`."""
        external = self.settings.external
        if not external or not external[k]:
            return a
        start = sum(external[:k])
        return concatenate([x[:, start : start + external[k]], a if k else 0 * x[:, : self.settings.layers[0]]], 1)


def compute_kept_pixels(draws: Any, base_grid: Any, max_fraction: float) -> Any:
    """Return random erasing's mask from uniform `draws` of shape (4, image_count, 1), in torch or JAX."""
    side, stretch = ((2 * draws[0] - 1).clip(min=0) * max_fraction) ** 0.5, 3 ** (draws[1] - 0.5)
    half_sizes = side * stretch, side / stretch  # the grid spans the image from -1 to 1
    x, y = (abs(base_grid[k] - (2 * draws[2 + k] - 1) * (1 - size)) >= size for k, size in enumerate(half_sizes))
    return x | y


@cache
def get_dataset(data: str | None = None, validation: int | None = None, train_size: int | None = None) -> Dataset:
    return load_dataset(Settings(data=data, validation=validation, train_size=train_size))
