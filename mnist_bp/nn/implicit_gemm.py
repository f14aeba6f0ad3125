"""The matmuls of an eager convolution without its patch matrix, which repeats each pixel for every kernel offset.

These operands stand in for matrices in the equations, and multiply with the CPU's convolution kernels (implicit GEMM).
A traced step gets real matrices, since the compiler reads patches as a view.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional, grad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from mnist_bp.core import convolution
from mnist_bp.core.windows import WindowGeometry, to_images, to_rows


def create_patch_operand(images: Tensor, geometry: WindowGeometry) -> Any:
    """Return an operand that multiplies as `extract_patches(images, geometry)` does."""
    if not _is_eager_cpu(images):
        return convolution.extract_patches(images, geometry)
    channels_last = to_images(to_rows(images), images.shape[2:])  # so that the products are rows without a copy
    return _ImplicitPatches(channels_last, geometry)


@dataclass
class FoldingWeight:
    """A matrix W whose product δ @ W is folded from the patches back into images of `image_shape`."""

    weight: Tensor
    image_shape: Sequence[int]
    geometry: WindowGeometry

    def __rmatmul__(self, delta: Tensor) -> Tensor:
        if not _is_eager_cpu(delta):
            return convolution.fold_patch_errors(delta @ self.weight, self.image_shape, self.geometry)
        filters = convolution.unflatten_filters(self.weight, self.geometry)
        errors = to_images(delta, self.geometry.count_windows(self.image_shape[2:]))
        return grad.conv2d_input(self.image_shape, filters, errors, *_get_arguments(self.geometry))


@dataclass
class _ImplicitPatches:
    images: Tensor
    geometry: WindowGeometry

    def __matmul__(self, transposed_weight: Tensor, bias: Tensor | None = None) -> Tensor:
        filters = convolution.unflatten_filters(transposed_weight.T, self.geometry)
        return to_rows(functional.conv2d(self.images, filters, bias, *_get_arguments(self.geometry)))

    def __rmatmul__(self, transposed_delta: Tensor) -> Tensor:
        errors = to_images(transposed_delta.T, self.geometry.count_windows(self.images.shape[2:]))
        shape = len(transposed_delta), self.images.shape[1], *self.geometry.kernel_size
        filters = grad.conv2d_weight(self.images, shape, errors, *_get_arguments(self.geometry))
        return convolution.flatten_filters(filters)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Tensor:
        first, patches, *weights = args
        return patches.__matmul__(*weights, first) if function is Tensor.addmm else patches.__rmatmul__(first)


def _get_arguments(geometry: WindowGeometry) -> tuple[Any, ...]:
    return geometry.stride, geometry.padding, geometry.dilation


def _is_eager_cpu(x: Tensor) -> bool:
    """On a GPU, torch's convolutions default to TF32 and to sums in any order."""
    return x.is_cpu and not is_in_torch_dispatch_mode()
