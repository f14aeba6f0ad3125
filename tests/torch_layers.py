"""Stacks built from torch's own operations, as the reference for `Network`."""

import re

import torch
from hypothesis import strategies as st
from torch.nn import functional

from mnist_bp import InputError, Topology
from mnist_bp.checking import reference


def list_items(layers):
    for item in map(str, layers):
        if item.startswith("res"):
            convolution = f"conv{item[3:]}p{int(item[-1]) // 2}"
            yield from ("fork", convolution, "norm", convolution, "norm", "join")
        else:
            yield item


def compute_reference_logits(network, x, training=True):
    """Parse the `layers` notation independently, with the network's tensors. Training updates its running averages."""
    topology, counts = network.topology, {}
    height, width, channels = topology.image
    x, activate = x.view(-1, channels, height, width), torch.clone
    skips = []
    for item in list_items(topology.layers[1:]):
        if item in ("fork", "join"):
            x, activate = (x + skips.pop(), activate) if item == "join" else (activate(x), torch.clone)
            skips += [x] * (item == "fork")
            continue
        kind, numbers, stride, padding = re.fullmatch(r"([a-z]*)([\dx]*)(?:s(\d))?(?:p(\d))?", str(item)).groups()
        name = kind or "dense"
        counts[name] = counts.get(name, 0) + 1
        tensors = network.get_tensors().get(f"{name}{counts[name]}")
        if name in ("dense", "conv"):
            x, activate = activate(x), reference.BUILT_IN_ACTIVATIONS[topology.hidden]
        if name == "dense":
            x = functional.linear(x.permute(0, 2, 3, 1).flatten(1), tensors["weight"], tensors.get("bias"))[
                ..., None, None
            ]
        elif name == "conv":
            filters, side = map(int, numbers.split("x"))
            weight = tensors["weight"].view(filters, side, side, -1).permute(0, 3, 1, 2)
            x = functional.conv2d(x, weight, tensors.get("bias"), int(stride or 1), int(padding or 0))
        elif name == "norm":  # torch.nn.functional's refuses a single value
            x = torch.batch_norm(
                x, tensors["gain"], tensors["shift"], tensors["mean"], tensors["variance"], training, 0.1, 1e-5, False
            )
        elif name == "globalavgpool":
            x, activate = functional.adaptive_avg_pool2d(activate(x), 1), torch.clone
        elif name == "layernorm":
            x = functional.layer_norm(x, x.shape[1:]) * tensors["gain"][:, None, None] + tensors["shift"][:, None, None]
        else:
            x = (functional.max_pool2d if name == "pool" else functional.avg_pool2d)(
                x, int(numbers), int(stride or numbers)
            )
    return x.flatten(1)


def list_backward_nodes(output):
    """Return the class names of the nodes in the autograd graph of `output`."""
    visited, pending = set(), [output.grad_fn]
    while pending:
        visited.add(node := pending.pop())
        pending += [following for following, _ in node.next_functions if following and following not in visited]
    return {type(node).__name__ for node in visited}


def create_topology(image, layers, **options):
    """Return the topology for images of shape `image`, or None if it is invalid."""
    try:
        return Topology((image[0] * image[1] * image[2], *layers), image=image, **options)
    except InputError:
        return None


def _one_of(*values):
    return st.sampled_from(values)


_CONVOLUTIONS = st.builds(
    "conv{}x{}s{}p{}".format, _one_of(1, 3, 17), _one_of(1, 2, 3, 4), _one_of(1, 1, 2, 3), _one_of(0, 0, 1)
)
_POOLS = st.builds("{}{}{}".format, _one_of("pool", "avgpool"), _one_of(1, 2, 2, 3), _one_of("", "", "s1", "s2"))
_NORMS = _one_of("norm", "layernorm")

RESIDUAL_STACKS = st.builds(
    lambda size, front, blocks, back, **options: create_topology((*size, 3), [*front, *blocks, *back, 5], **options),
    st.tuples(st.integers(3, 9), st.integers(3, 9)),
    _one_of((), ("conv3x2",), ("conv3x3p1", "pool2", "norm")),
    st.lists(_one_of("res3x1", "res3x3", "res3x5", "norm", "conv3x1"), min_size=1, max_size=3),
    _one_of(("globalavgpool",), ("globalavgpool", "layernorm", 4), ("avgpool1",), (3, "res3x1", "globalavgpool")),
    hidden=_one_of("relu", "tanh"),
    biases=st.booleans(),
).filter(bool)

STACKS = st.builds(
    lambda image, first, front, back, **options: create_topology(image, [first, *front, *back, 5], **options),
    st.tuples(st.integers(5, 13), st.integers(5, 13), _one_of(1, 1, 3)),
    _CONVOLUTIONS | _CONVOLUTIONS | _POOLS,
    st.lists(_CONVOLUTIONS | _POOLS | _NORMS, max_size=4),
    st.lists(st.integers(2, 9) | _NORMS, max_size=2),
    hidden=_one_of("relu", "tanh"),
    biases=st.booleans(),
).filter(bool)
