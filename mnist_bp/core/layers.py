"""Layers without autograd: each has a forward pass, a hand-written backward pass and named parameters.

To add one, write its class and register it in `stack.LAYERS`. Its name can then be used in a network's `layers`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

from mnist_bp.core import equations
from mnist_bp.core.activations import Elementwise

if TYPE_CHECKING:
    from torch import Tensor


class Size(NamedTuple):
    """The shape of one sample. After a dense layer it has one position, and the units are its channels."""

    height: int
    width: int
    channels: int

    @property
    def positions(self) -> int:
        return self.height * self.width

    @property
    def flat(self) -> Size:
        return Size(1, 1, self.positions * self.channels)

    def __str__(self) -> str:
        return f"{self.height} x {self.width} with {self.channels} channel{'s' * (self.channels != 1)}"


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    #: The initial value. None marks a weight matrix, which is initialised randomly and is regularised.
    start: float | None = None
    #: Whether it is a running average of the layer's `statistics`: a buffer, passed only in evaluation mode.
    running: bool = False


class Layer(ABC):
    """Maps x to y, which are matrices with one row per sample or, for images, per position in each sample.

    Each method receives the layer's parameters as keyword arguments.
    """

    def __init__(self, inputs: Size) -> None:
        self.inputs = self.outputs = inputs

    @property
    def units(self) -> int:
        """The number of columns of x."""
        return self.inputs.channels

    def parameters(self) -> dict[str, Parameter]:
        return {}

    @abstractmethod
    def forward(self, x: Tensor, /, *args: Any, **parameters: Any) -> Tensor:
        """Return y."""

    @abstractmethod
    def backward(self, gradient: Tensor, x: Tensor, y: Tensor, /, *args: Any, **parameters: Any) -> Tensor:
        """Return ∂C/∂x from `gradient`, which is ∂C/∂y."""

    def gradients(self, gradient: Tensor, x: Tensor, y: Tensor, /, *args: Any, **parameters: Any) -> dict[str, Tensor]:
        """Return the cost's gradient for each parameter from `gradient`, which is ∂C/∂y."""
        return {}

    def statistics(self, x: Tensor) -> dict[str, Tensor]:
        """Return the mini-batch's value of each statistic that has a running average."""
        return {}


class Dense(Layer):
    """z = W a + b."""

    def __init__(self, inputs: Size, units: int, biases: bool) -> None:
        self.inputs, self.outputs = inputs, Size(1, 1, units)
        self.weight_shape, self.biases = (units, inputs.channels), biases

    def parameters(self) -> dict[str, Parameter]:
        bias = {"bias": Parameter(self.weight_shape[:1], start=0.0)} if self.biases else {}
        return {"weight": Parameter(self.weight_shape), **bias}

    def forward(self, a: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return equations.compute_weighted_input(a, weight, bias)

    def backward(self, delta: Tensor, a: Tensor, z: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return equations.bp2_carried_error(weight, delta)

    def gradients(
        self, delta: Tensor, a: Tensor, z: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> dict[str, Tensor]:
        gradients = {"weight": equations.bp4_weight_gradient(delta, a)}
        if bias is not None:
            gradients["bias"] = equations.bp3_bias_gradient(delta)
        return gradients


class Activate(Layer):
    """a = f(z)."""

    def __init__(self, inputs: Size, f: Elementwise) -> None:
        super().__init__(inputs)
        self.f = f

    def forward(self, z: Tensor) -> Tensor:
        return self.f(z)

    def backward(self, gradient: Tensor, z: Tensor, a: Tensor) -> Tensor:
        return equations.bp2_hidden_error(gradient, self.f, z, a)


class Dropout(Layer):
    """Multiplies a by `mask` in the forward pass, and its error by the same mask. Only training passes a mask."""

    def forward(self, a: Tensor, mask: Tensor | None = None) -> Tensor:
        return a if mask is None else a * mask

    def backward(self, gradient: Tensor, a: Tensor, dropped: Tensor, mask: Tensor | None = None) -> Tensor:
        return gradient if mask is None else gradient * mask


class Shortcut(Layer):
    """Ends a residual block: y = x + skip, where `skip` is the block's input. Both terms get the error unchanged."""

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return x + skip

    def backward(self, gradient: Tensor, x: Tensor, y: Tensor, skip: Tensor) -> Tensor:
        return gradient

    def gradients(self, gradient: Tensor, x: Tensor, y: Tensor, skip: Tensor) -> dict[str, Tensor]:
        return {"skip": gradient}


class External(Layer):
    """Concatenates `count` external inputs x with the previous layer's activations: [x; a]."""

    def __init__(self, inputs: Size, count: int) -> None:
        self.inputs, self.outputs, self.count = inputs, Size(1, 1, count + inputs.channels), count

    def forward(self, a: Tensor, x: Tensor) -> Tensor:
        import torch  # deferred, so that options are validated before this slow import

        return torch.cat([x, a], dim=1)

    def backward(self, gradient: Tensor, a: Tensor, concatenated: Tensor, x: Tensor) -> Tensor:
        return gradient[:, self.count :]  # the first `count` columns of Wᵀδ belong to x

    def gradients(self, gradient: Tensor, a: Tensor, concatenated: Tensor, x: Tensor) -> dict[str, Tensor]:
        return {"x": gradient[:, : self.count]}
