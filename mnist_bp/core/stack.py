"""Parsing the notation of `layers`, such as 784,conv16x5,pool2,norm,128,10, into a stack of `Layer` objects."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from inspect import signature
from itertools import takewhile

from mnist_bp.core.activations import Elementwise
from mnist_bp.core.convolution import AveragePooling, Convolution, Flatten, GlobalAveragePooling, MaxPooling, Unflatten
from mnist_bp.core.layers import Activate, Dense, Dropout, External, Layer, Shortcut, Size
from mnist_bp.core.normalisation import BatchNorm, LayerNorm
from mnist_bp.errors import InputError, UnknownNameError

#: Each is called with its input Size, followed by any numbers after its name.
LAYERS: dict[str, Callable[..., Layer]] = {
    "conv": Convolution,
    "pool": MaxPooling,
    "avgpool": AveragePooling,
    "globalavgpool": GlobalAveragePooling,
    "res": Shortcut,  # after the layers that `expand_blocks` inserts
    "norm": BatchNorm,
    "layernorm": LayerNorm,
}
#: A residual block has this many convolutions, each followed by batch normalisation.
BLOCK_CONVOLUTION_COUNT = 2
_IMAGE_KINDS = ("conv", "pool", "avgpool", "globalavgpool", "res")
_NOTATION = re.compile(r"(?P<kind>\D+)(?P<numbers>\d+(x\d+)?)?(s(?P<stride>\d+))?(p(?P<padding>\d+))?")
_FORMATS = {
    "conv": "conv<channels>x<kernel_size>[s<stride>][p<padding>], such as conv16x5 or conv16x5s2p2",
    "pool": "pool<kernel_size>[s<stride>], such as pool2 or pool3s2",
    "avgpool": "avgpool<kernel_size>[s<stride>], such as avgpool2",
    "globalavgpool": "globalavgpool, with no size",
    "res": "res<channels>x<kernel_size> with an odd kernel_size, such as res64x3",
}

Item = int | str


def get_layer_kind(item: Item) -> str:
    if not isinstance(item, str):
        return "dense"
    match = _NOTATION.fullmatch(item)
    kind = match["kind"] if match and item not in LAYERS else item
    if kind not in LAYERS:
        raise UnknownNameError("layers", item, ["a size", *LAYERS])
    return kind


def has_weights(item: Item) -> bool:
    return get_layer_kind(item) in ("dense", "conv")


def takes_activated_input(item: Item) -> bool:
    """Return whether the hidden activation of the last layer with weights is applied before `item` at the latest."""
    return has_weights(item) or get_layer_kind(item) == "globalavgpool"


def expand_blocks(items: Sequence[Item]) -> Iterator[Item]:
    """Yield `items` with each residual block preceded by its layers. The block's own item then stands for the sum."""
    for item in items:
        if get_layer_kind(item) == "res":
            if not (match := re.fullmatch(r"res([1-9]\d*)x(\d*[13579])", str(item))):
                raise InputError(f"Invalid layer {item!r} in `layers`: expected {_FORMATS['res']}")
            yield from [f"conv{match[1]}x{match[2]}p{int(match[2]) // 2}", "norm"] * BLOCK_CONVOLUTION_COUNT
        yield item


def takes_images(items: Sequence[Item]) -> bool:
    return any(get_layer_kind(item) in _IMAGE_KINDS for item in items)


def build_stack(
    items: Sequence[Item], inputs: Size, f: Elementwise, biases: bool, external: Sequence[int]
) -> dict[str, Layer]:
    """Return the layers for the `items` after the input size, named by kind and ordinal: conv1, pool1, dense1, …"""
    stack, counts = {}, Counter[str]()
    for kind, layer in _generate_layers(list(expand_blocks(items)), inputs, f, biases, iter(external)):
        counts[kind] += 1
        stack[f"{kind}{counts[kind]}"] = layer
    return stack


def _generate_layers(
    items: Sequence[Item], size: Size, f: Elementwise, biases: bool, external: Iterator[int]
) -> Iterator[tuple[str, Layer]]:
    if takes_images(items):
        yield "unflatten", Unflatten(size)
    unactivated_kind, weighted_input_sizes = "", []
    for index, item in enumerate(items):
        kind, layers = get_layer_kind(item), list[tuple[str, Layer]]()
        if takes_activated_input(item):
            if unactivated_kind:
                layers.append(("activation", Activate(size, f)))
            if unactivated_kind == "dense":
                layers.append(("dropout", Dropout(size)))
            unactivated_kind = kind if has_weights(item) else ""
        weighted_input_sizes += [size] * has_weights(item)
        # Batch normalisation subtracts the mean, which cancels a bias.
        before_activation = takewhile(lambda later: not takes_activated_input(later), items[index + 1 :])
        has_biases = biases and "norm" not in before_activation
        if kind == "res":
            if (block_input := weighted_input_sizes[-BLOCK_CONVOLUTION_COUNT]) != size:
                raise InputError(
                    f"Invalid layer {item!r} in `layers`: a residual block keeps its channel count, and its input is "
                    f"{block_input}; put conv{size.channels}x3p1 before it"
                )
            layers.append((kind, Shortcut(size)))
        elif isinstance(item, str):
            layers.append((kind, _parse_named_layer(item, size, has_biases)))
        else:
            if size.positions > 1:
                layers.append(("flatten", Flatten(size)))
            if count := next(external):
                layers.append(("external", External(size, count)))
            layers.append((kind, Dense(layers[-1][1].outputs if layers else size, item, has_biases)))
        size = layers[-1][1].outputs
        yield from layers


def _parse_named_layer(item: str, inputs: Size, has_biases: bool) -> Layer:
    kind = get_layer_kind(item)
    match = _NOTATION.fullmatch(item) if item != kind else None
    numbers = [int(number) for number in match["numbers"].split("x")] if match and match["numbers"] else []
    options = {name: int(match[name]) for name in ("stride", "padding") if match and match[name]}
    arguments = [inputs, *([has_biases] if kind == "conv" else []), *numbers]
    try:
        if len(numbers) != {"conv": 2, "pool": 1, "avgpool": 1}.get(kind, len(numbers)):
            raise TypeError
        signature(LAYERS[kind]).bind(*arguments, **options)
    except TypeError:
        parameter_names = list(signature(LAYERS[kind]).parameters)[1:]
        expected = _FORMATS.get(kind, kind + "x".join(f"<{name}>" for name in parameter_names))
        raise InputError(f"Invalid layer {item!r} in `layers`: expected {expected}") from None
    try:
        return LAYERS[kind](*arguments, **options)
    except ValueError as error:
        raise InputError(f"Invalid layer {item!r} in `layers`: {error}; its input is {inputs}") from None
