"""The architecture of a network: its layers, their inputs, its activations and its cost."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import isqrt, prod

from mnist_bp.core import stack
from mnist_bp.core.activations import HIDDEN_ACTIVATIONS, OUTPUT_ACTIVATIONS, Activation, Elementwise
from mnist_bp.core.costs import COSTS, Cost
from mnist_bp.core.layers import Dense, Layer, Shortcut, Size
from mnist_bp.errors import InputError, UnknownNameError


@dataclass(frozen=True)
class Topology:
    """`layers` lists each layer's unit count, starting with the input. A string, such as conv16x5 or norm, names a
    layer in `stack.LAYERS`. The hidden activation is applied once between any two layers with weights.

    `image` is the (height, width, channels) of the input for convolution and pooling. The default is a square image
    with one or three channels.

    `external[k]` is the number of external inputs x that are concatenated with layer k's activations: z = W [x; a].
    If there are any, they are the only input, and layer 0's units are zeros. `pixels` then lists the pixel index of
    each external input, layer after layer; by default the pixels are taken in order.
    """

    layers: tuple[int | str, ...]
    hidden: str = "relu"
    output: str = "sigmoid"
    cost: str = "quadratic"
    biases: bool = True
    external: tuple[int, ...] = ()
    pixels: tuple[int, ...] = ()
    image: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in ("layers", "external", "pixels", "image"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        for name, registry in (("hidden", HIDDEN_ACTIVATIONS), ("output", OUTPUT_ACTIVATIONS), ("cost", COSTS)):
            if getattr(self, name) not in registry:
                raise UnknownNameError(name, getattr(self, name), registry)
        if self.output == "linear" and self.cost_function.cancels_derivative:
            raise InputError(f"`cost={self.cost!r}` needs outputs between 0 and 1: set `output` to sigmoid or softmax")
        if len(self.sizes) < 2 or (self.sizes[0], self.sizes[-1]) != (self.layers[0], self.layers[-1]):
            raise InputError("`layers` must start and end with a size, such as 784,100,10")
        if self.external and self.takes_images:
            raise InputError("`external` cannot be combined with convolution or pooling")
        if self.external and (len(self.external) != self.depth or min(self.external) < 0 or not any(self.external)):
            raise InputError(
                f"`external` needs a count, not all 0, for each of the {self.depth} layers below the output"
            )
        if self.image and (len(self.image) != 3 or prod(self.image) != self.input_size or min(self.image) < 1):
            raise InputError(f"`image` must be the (height, width, channels) of the {self.input_size} inputs")
        # A stack for images that are not square cannot be validated until `image` is known.
        if self.sizes[0] < 0 or (self._input_shape and min(min(shape) for shape in self.weight_shapes) < 1):
            raise InputError("`layers` needs at least two positive sizes, such as 784,100,10")
        if self.pixels and (len(self.pixels) != sum(self.external) or min(self.pixels) < 0):
            raise InputError(f"`pixels` must have one index for each of the {sum(self.external)} external inputs")

    @cached_property
    def stack(self) -> dict[str, Layer]:
        """The layers from the input to the output's z, by name: dense1, activation1, dropout1, dense2, …"""
        if not self._input_shape:
            raise InputError(
                f"{self.input_size} inputs are not a square image: give their (height, width, channels) as `image`"
            )
        return stack.build_stack(
            self.layers[1:], self._input_shape, self.hidden_activation, self.biases, self.external_counts
        )

    @property
    def _input_shape(self) -> Size | None:
        if not self.takes_images:
            return Size(1, 1, self.sizes[0])
        squares = (Size(side := isqrt(self.sizes[0] // channels), side, channels) for channels in (1, 3))
        return Size(*self.image) if self.image else next((s for s in squares if prod(s) == self.sizes[0]), None)

    @property
    def takes_images(self) -> bool:
        return stack.takes_images(self.layers)

    def get_layer_names(self, kind: type[Layer]) -> list[str]:
        """Return the names of the stack's instances of `kind`, in order."""
        return [name for name, layer in self.stack.items() if isinstance(layer, kind)]

    @cached_property
    def shortcuts(self) -> dict[str, str]:
        """For each residual block's sum, the name of the block's first layer, whose input it adds."""
        names, weighted = list(self.stack), self.get_layer_names(Dense)
        return {
            name: [each for each in weighted if names.index(each) < names.index(name)][-stack.BLOCK_CONVOLUTION_COUNT]
            for name in self.get_layer_names(Shortcut)
        }

    @cached_property
    def lowest_with_parameters(self) -> str:
        """The name of the layer at which backpropagation can stop."""
        return next(name for name, layer in self.stack.items() if layer.parameters())

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The integers in `layers`."""
        return tuple(item for item in self.layers if not isinstance(item, str))

    @property
    def is_perceptron(self) -> bool:
        return self.sizes == self.layers

    @cached_property
    def depth(self) -> int:
        """The number of weight matrices."""
        return sum(map(stack.has_weights, stack.expand_blocks(self.layers[1:])))

    @property
    def external_counts(self) -> tuple[int, ...]:
        return self.external or (0,) * self.depth

    @cached_property
    def input_size(self) -> int:
        return sum(self.external) or self.sizes[0]

    @property
    def weight_shapes(self) -> list[tuple[int, int]]:
        """Each weight matrix's (outputs, inputs). External inputs are the first columns, and a filter is a row."""
        return [layer.weight_shape for layer in self.stack.values() if isinstance(layer, Dense)]

    @property
    def weight_count(self) -> int:
        return sum(map(prod, self.weight_shapes))

    @property
    def multiply_adds(self) -> int:
        """The number of multiply-adds in one sample's forward pass."""
        layers = (layer for layer in self.stack.values() if isinstance(layer, Dense))
        return sum(prod(layer.weight_shape) * layer.outputs.positions for layer in layers)

    @property
    def values_per_sample(self) -> int:
        """The number of values that one sample's forward pass stores, including convolution patches."""
        layers = self.stack.values()
        patches = sum(layer.weight_shape[1] * layer.outputs.positions for layer in layers if isinstance(layer, Dense))
        return patches + sum(prod(layer.outputs) for layer in layers)

    @property
    def hidden_activation(self) -> Elementwise:
        return HIDDEN_ACTIVATIONS[self.hidden]

    @property
    def output_activation(self) -> Activation:
        return OUTPUT_ACTIVATIONS[self.output]

    @property
    def cost_function(self) -> Cost:
        return COSTS[self.cost]
