"""Convolution and pooling: first their equations, on images, and then the layers of a stack that apply them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import inf, prod
from typing import TYPE_CHECKING

from mnist_bp.core.layers import Dense, Layer, Size
from mnist_bp.core.windows import WindowGeometry, fold, split_by_offset, to_images, to_rows, unfold

if TYPE_CHECKING:
    from torch import Tensor


def extract_patches(images: Tensor, geometry: WindowGeometry) -> Tensor:
    """Return one row per window (im2col). A convolution is a dense layer on these rows."""
    return unfold(images, geometry).flatten(3).flatten(0, 2)


def flatten_filters(filters: Tensor) -> Tensor:
    """Reshape torch's (filters, channels, height, width) to W, whose columns match those of `extract_patches`."""
    return filters.movedim(1, -1).flatten(1)


def unflatten_filters(weight: Tensor, geometry: WindowGeometry) -> Tensor:
    """Apply the inverse of `flatten_filters`."""
    return weight.reshape(len(weight), *geometry.kernel_size, -1).movedim(-1, 1)


def fold_patch_errors(errors: Tensor, image_shape: Sequence[int], geometry: WindowGeometry) -> Tensor:
    """Return ∂C/∂images from BP2's `errors` for the rows of `extract_patches` (col2im)."""
    windows = errors.reshape(-1, *geometry.count_windows(image_shape[2:]), *geometry.kernel_size, image_shape[1])
    return fold(split_by_offset(windows), image_shape, geometry)


def pool_maximum(images: Tensor, geometry: WindowGeometry) -> Tensor:
    candidates = split_by_offset(unfold(images, geometry, -inf))
    return reduce(lambda largest, other: largest.maximum(other), candidates).movedim(-1, 1)


def route_error_to_maximum(gradient: Tensor, images: Tensor, maxima: Tensor, geometry: WindowGeometry) -> Tensor:
    """Only a window's maximum affects the cost, so only it gets the error. In a tie, the first maximum does."""
    candidates = split_by_offset(unfold(images, geometry, -inf))
    gradient, maxima, offsets = gradient.movedim(1, -1), maxima.movedim(1, -1), range(len(candidates))
    argmax = maxima.new_zeros(maxima.shape).int()
    for offset in reversed(offsets):
        argmax = argmax.masked_fill(candidates[offset] == maxima, offset)
    return fold((gradient * (argmax == offset) for offset in offsets), images.shape, geometry)


def pool_mean(images: Tensor, geometry: WindowGeometry) -> Tensor:
    first, *others = split_by_offset(unfold(images, geometry))
    return (sum(others, first) / prod(geometry.kernel_size)).movedim(-1, 1)


def spread_error_evenly(gradient: Tensor, image_shape: Sequence[int], geometry: WindowGeometry) -> Tensor:
    """Each of a window's n elements contributes 1/n of the mean, so each gets 1/n of the error."""
    n = prod(geometry.kernel_size)
    return fold([gradient.movedim(1, -1) / n] * n, image_shape, geometry)


@dataclass(frozen=True)
class SquareWindows:
    """The windows of a layer in a stack, which has one kernel size, stride and padding for both axes."""

    kernel_size: int
    stride: int
    padding: int = 0

    @property
    def geometry(self) -> WindowGeometry:
        return WindowGeometry(
            (self.kernel_size, self.kernel_size), (self.stride, self.stride), (self.padding, self.padding)
        )

    def get_output_size(self, inputs: Size, channels: int) -> Size:
        """Raise ValueError unless at least one window fits in `inputs`."""
        if min(self.kernel_size, self.stride) < 1:
            raise ValueError("kernel size and stride must be at least 1")
        if self.padding >= self.kernel_size:
            raise ValueError("padding must be less than the kernel size")
        height, width = self.geometry.count_windows(inputs[:2])
        if min(height, width) < 1:
            raise ValueError(f"the {self.kernel_size} x {self.kernel_size} kernel is larger than the input")
        return Size(height, width, channels)


class Convolution(Dense):
    """A dense layer applied to every patch of an image, so BP2, BP3 and BP4 apply unchanged."""

    def __init__(
        self, inputs: Size, biases: bool, filters: int, kernel_size: int, stride: int = 1, padding: int = 0
    ) -> None:
        super().__init__(Size(1, 1, kernel_size * kernel_size * inputs.channels), filters, biases)
        self.windows = SquareWindows(kernel_size, stride, padding)
        self.inputs, self.outputs = inputs, self.windows.get_output_size(inputs, filters)

    def forward(self, a: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return super().forward(self._extract_patches(a), weight, bias)

    def backward(self, delta: Tensor, a: Tensor, z: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        image_shape = to_images(a, self.inputs[:2]).shape
        return to_rows(fold_patch_errors(super().backward(delta, a, z, weight), image_shape, self.windows.geometry))

    def gradients(
        self, delta: Tensor, a: Tensor, z: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> dict[str, Tensor]:
        return super().gradients(delta, self._extract_patches(a), z, weight, bias)

    def _extract_patches(self, a: Tensor) -> Tensor:
        return extract_patches(to_images(a, self.inputs[:2]), self.windows.geometry)


class Pooling(Layer):
    def __init__(self, inputs: Size, kernel_size: int, stride: int | None = None) -> None:
        self.windows = SquareWindows(kernel_size, kernel_size if stride is None else stride)
        self.inputs, self.outputs = inputs, self.windows.get_output_size(inputs, inputs.channels)


class MaxPooling(Pooling):
    def forward(self, x: Tensor) -> Tensor:
        return to_rows(pool_maximum(to_images(x, self.inputs[:2]), self.windows.geometry))

    def backward(self, gradient: Tensor, x: Tensor, y: Tensor) -> Tensor:
        gradient, maxima = to_images(gradient, self.outputs[:2]), to_images(y, self.outputs[:2])
        return to_rows(route_error_to_maximum(gradient, to_images(x, self.inputs[:2]), maxima, self.windows.geometry))


class AveragePooling(Pooling):
    def forward(self, x: Tensor) -> Tensor:
        return to_rows(pool_mean(to_images(x, self.inputs[:2]), self.windows.geometry))

    def backward(self, gradient: Tensor, x: Tensor, y: Tensor) -> Tensor:
        image_shape = to_images(x, self.inputs[:2]).shape
        return to_rows(spread_error_evenly(to_images(gradient, self.outputs[:2]), image_shape, self.windows.geometry))


class GlobalAveragePooling(Layer):
    """The mean of each channel over the n positions of an image. Each position gets 1/n of the error."""

    def __init__(self, inputs: Size) -> None:
        self.inputs, self.outputs = inputs, Size(1, 1, inputs.channels)

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(-1, self.inputs.positions, self.units).mean(1)

    def backward(self, gradient: Tensor, x: Tensor, y: Tensor) -> Tensor:
        n = self.inputs.positions
        return (gradient / n)[:, None].expand(-1, n, -1).reshape(x.shape)


class Unflatten(Layer):
    """Reshapes one row per image, in (channel, height, width) order, to one row per position."""

    def __init__(self, image: Size) -> None:
        self.inputs, self.outputs = image.flat, image

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), self.outputs.channels, -1).mT.reshape(-1, self.outputs.channels)

    def backward(self, gradient: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return gradient.reshape(len(x), -1, self.outputs.channels).mT.reshape(x.shape)


class Flatten(Layer):
    """Reshapes one row per position to one row per image, in (height, width, channel) order."""

    def __init__(self, inputs: Size) -> None:
        self.inputs, self.outputs = inputs, inputs.flat

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(-1, self.outputs.channels)

    def backward(self, gradient: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return gradient.reshape(x.shape)
