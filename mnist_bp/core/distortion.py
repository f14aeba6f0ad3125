"""Affine and elastic distortion, flipping and erasing of training images.

Each distortion is a random linear combination of fixed displacement fields, so a batch needs one small matmul per axis.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import log, pi, radians, sqrt, tan

import torch
from torch import Tensor

from mnist_bp.core import rng

_AFFINE_FIELD_COUNT = 6
_MAX_ELASTIC_FIELD_COUNT = 256
_MAX_ASPECT_RATIO = 3
_EXPLAINED_VARIANCE_FRACTION = 0.995


@dataclass(frozen=True)
class Distortion:
    height: int
    width: int
    x: Tensor  # (pixels,): each pixel's coordinate
    y: Tensor
    x_fields: Tensor  # (fields, pixels): the elastic ones, then the affine ones
    y_fields: Tensor  # the affine ones, then the elastic ones

    def sample_source_positions(self, keys: Tensor, strength: Tensor) -> tuple[Tensor, Tensor]:
        """Return the source (x, y) of each pixel of m distorted images. The axes share only the affine coefficients."""
        field_count = len(self.x_fields)
        coefficients = (2 * rng.uniform(keys, 2 * field_count - _AFFINE_FIELD_COUNT) - 1) * strength
        return self.x + coefficients[:, :field_count] @ self.x_fields, self.y + coefficients[
            :, -field_count:
        ] @ self.y_fields

    def flip_positions(self, keys: Tensor, x: Tensor) -> Tensor:
        """Mirror the source positions `x` of a random half of the images."""
        return torch.where(rng.uniform(keys, 1) < 0.5, self.width - 1 - x, x)

    def erase_rectangles(self, images: Tensor, keys: Tensor, max_fraction: Tensor) -> Tensor:
        """In a random half of the flattened `images`, zero one rectangle of up to `max_fraction` of the area.

        Its sides, as fractions of the image's, have a ratio between 1/3 and 3. This is Zhong et al.'s random erasing.
        """
        area, ratio, left, top = rng.uniform(keys, 4).split(1, dim=1)
        side = ((2 * area - 1).clamp(min=0) * max_fraction).sqrt()
        stretch = ((ratio - 0.5) * log(_MAX_ASPECT_RATIO)).exp()

        def is_inside(positions: Tensor, length: Tensor, offset: Tensor) -> Tensor:
            start = offset * (1 - length)
            return (positions > start) & (positions < start + length)

        is_erased = is_inside((self.x + 0.5) / self.width, side * stretch, left)
        is_erased = is_erased & is_inside((self.y + 0.5) / self.height, side / stretch, top)
        return self._map_planes(lambda plane: plane.masked_fill(is_erased, 0), images)

    def resample(self, images: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Sample m flattened `images` bilinearly at (`x`, `y`), with border padding."""
        x, y = x.clamp(0, self.width - 1), y.clamp(0, self.height - 1)
        left, top = x.floor().clamp(max=self.width - 2), y.floor().clamp(max=self.height - 2)
        corner = (top * self.width + left).int()

        def interpolate_row(plane: Tensor, start: Tensor) -> Tensor:
            return plane.gather(1, start).float().lerp(plane.gather(1, start + 1).float(), x - left)

        def interpolate_plane(plane: Tensor) -> Tensor:
            return interpolate_row(plane, corner).lerp(interpolate_row(plane, corner + self.width), y - top)

        return self._map_planes(interpolate_plane, images)

    def _map_planes(self, function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """Apply `function` to each channel of the flattened `images`, so that all are changed in the same way."""
        planes = [function(plane) for plane in images.split(self.height * self.width, dim=1)]
        return planes[0] if len(planes) == 1 else torch.cat(planes, dim=1)


def create_affine_fields(x: Tensor, y: Tensor, rotation: float, zoom: float, shear: float, shift: float) -> Tensor:
    """Return the six fields at full magnitude, with shape (6, 2, pixels). Rotation is a first-order approximation."""
    x, y, zeros, tangent = x - x.mean(), y - y.mean(), torch.zeros_like(x), tan(radians(rotation))
    displacements = [
        (-tangent * y, tangent * x),
        (zoom * x, zeros),
        (zeros, zoom * y),
        (shear * y, zeros),
        (zeros + shift, zeros),
        (zeros, zeros + shift),
    ]
    return torch.stack([torch.stack(displacement) for displacement in displacements])


def create_elastic_fields(height: int, width: int, alpha: float, sigma: float) -> Tensor:
    """Return the principal components of Simard's field: noise in ±`alpha`, blurred by a Gaussian of width `sigma`."""

    def decompose_covariance(size: int) -> tuple[Tensor, Tensor]:
        indices = torch.arange(size, dtype=torch.float64)
        covariance = (-((indices - indices[:, None]) ** 2) / (4 * sigma**2)).exp() / (2 * sigma * sqrt(pi))
        return torch.linalg.eigh(covariance)

    (row_variances, rows), (column_variances, columns) = decompose_covariance(height), decompose_covariance(width)
    variances, order = row_variances.outer(column_variances).flatten().sort(descending=True, stable=True)
    component_count = int((variances.cumsum(0) < _EXPLAINED_VARIANCE_FRACTION * variances.sum()).sum()) + 1
    selected = order[: min(component_count, _MAX_ELASTIC_FIELD_COUNT) if alpha else 0]
    shapes = rows.T[selected // width, :, None] * columns.T[selected % width, None, :]
    return (alpha * variances[: len(selected), None].sqrt() * shapes.flatten(1)).float()


def create_distortion(
    size: tuple[int, int], affine: tuple[float, float, float, float], alpha: float, sigma: float, device: torch.device
) -> Distortion:
    """Return the fields for images of `size` (height, width). `affine` is (rotation, zoom, shear, shift)."""
    height, width = size
    x, y = torch.arange(width).repeat(height).float(), torch.arange(height).repeat_interleave(width).float()
    displacements, elastic = create_affine_fields(x, y, *affine), create_elastic_fields(height, width, alpha, sigma)
    tensors = x, y, torch.cat([elastic, displacements[:, 0]]), torch.cat([displacements[:, 1], elastic])
    return Distortion(height, width, *(tensor.to(device) for tensor in tensors))
