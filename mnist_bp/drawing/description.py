"""The description of a model from which the page builds its layout and chooses its equations."""

from typing import Any

import numpy as np

from mnist_bp.core.activations import Elementwise, Linear, Softmax
from mnist_bp.core.costs import COSTS, Quadratic
from mnist_bp.core.layers import Size
from mnist_bp.core.stack import BLOCK_CONVOLUTION_COUNT
from mnist_bp.data.transform import InputTransform
from mnist_bp.drawing.passes import Runner
from mnist_bp.drawing.sample import get_cost_name
from mnist_bp.inference.model import Model

#: The page gets only as many of a layer's feature maps as are legible in one tile.
MAX_MAP_COUNT, MAX_MAP_VALUE_COUNT = 20, 6400


def count_shown_maps(size: Size) -> int:
    if size.positions == 1:
        return size.channels
    return max(1, min(size.channels, MAX_MAP_COUNT, MAX_MAP_VALUE_COUNT // size.positions))


def describe_model(model: Model, runner: Runner) -> dict[str, Any]:
    transform = model.transform
    image_size = Size(transform.height, transform.width, transform.channels)
    layers: list[dict[str, Any]] = [{"kind": "input", "shown_map_count": transform.channels, **image_size._asdict()}]
    for column in runner.columns:
        pixels = column.external_pixels
        layers.append(
            {
                "item": column.item,
                "kind": column.kind,
                "activation": column.activation,
                "parameters": column.parameter_names,
                "shown_map_count": count_shown_maps(column.size),
                "external": None if pixels is None else _describe_region(pixels, transform),
                "block_start": len(layers) - 2 * BLOCK_CONVOLUTION_COUNT if column.kind == "res" else None,
                **column.size._asdict(),
            }
        )
    output_size = image_size if model.task == "autoencoder" else runner.columns[-1].size.flat
    layers[-1] |= {"activation": model.output_name, "shown_map_count": output_size.channels, **output_size._asdict()}
    output_names = transform.output_names if model.task == "regression" else model.classes[-output_size.channels :]
    return {
        "name": model.run.name if model.run else "",
        "task": model.task,
        "classes": model.classes,
        "output_names": output_names,
        "member_count": len(model.members),
        "layers": layers,
        "cost": get_cost_name(model),
        "bp1": _describe_bp1(model),
        "has_known_background": bool(transform.framing or transform.get_pixel_scale().background),
    }


def _describe_bp1(model: Model) -> dict[str, str]:
    """Return the forms of BP1's two factors in `equations.bp1_output_error`."""
    cost, f = COSTS[get_cost_name(model)], model.output_activation
    if cost.cancels_derivative:
        return {"gradient": "residual", "derivative": "cancelled"}
    default = "elementwise" if isinstance(f, Elementwise) else "jacobian"
    derivative = {Linear: "identity", Softmax: "softmax"}.get(type(f), default)
    return {"gradient": "residual" if type(cost) is Quadratic else "custom", "derivative": derivative}


def _describe_region(pixels: np.ndarray, transform: InputTransform) -> dict[str, Any]:
    """Return the image positions of a layer's external inputs, and a name for that region."""
    height, width = transform.height, transform.width
    positions = np.unique(pixels % (height * width))
    if transform.column_major:
        positions = np.sort(positions % height * width + positions // height)
    grid, name = np.arange(height * width).reshape(height, width), f"{len(positions)} of the pixels"
    for vertical, rows in (("top", grid[: height // 2]), ("bottom", grid[height // 2 :])):
        for horizontal, quadrant in (("left", rows[:, : width // 2]), ("right", rows[:, width // 2 :])):
            if np.array_equal(quadrant.ravel(), positions):
                name = f"{vertical}-{horizontal} quadrant"
    return {"name": name, "positions": positions.tolist()}
