"""Both engines train convolution, pooling and normalisation as torch's own layers do."""

import pytest
import torch
from hypothesis import given, settings
from torch_layers import STACKS, compute_reference_logits, create_topology
from training_kit import (
    create_default_step_runner,
    create_engine,
    create_random_dataset,
    get_weights,
    sort_tensors,
    train_with_engine,
)

from mnist_bp import Network
from mnist_bp.checking import reference
from mnist_bp.compiler.cpu import winograd
from mnist_bp.core.topology import Topology
from mnist_bp.inference.cropping import crop_topology
from mnist_bp.inference.forward import Inference

CASES = {
    "lenet": ((14, 14, 1), ("conv6x3", "pool2", "conv16x3", "pool2", 12, 5)),
    "odd, with norms": ((13, 11, 1), ("conv17x3", "pool2", "norm", "conv5x2", "norm", 9, "norm", 5)),
    "colour, padded, strided": ((9, 10, 3), ("conv4x3p1", "layernorm", "conv18x3s2p1", "avgpool2", 7, "layernorm", 5)),
    "overlapping pools, one filter": ((11, 12, 1), ("conv1x3p2", "pool3s2", "conv3x2", "avgpool2s1", 5)),
    "a gradient that cancels": ((9, 9, 1), ("conv3x4s2", "norm", "norm", 5)),
    "residual": ((10, 9, 1), ("conv16x3p1", "norm", "res16x3", "conv24x3", "pool2", "res24x1", "globalavgpool", 5)),
    "Winograd": ((15, 14, 1), ("conv17x3", "conv20x3p1", "pool2", "norm", "conv24x2", "pool3", 5)),
    "long sums": ((20, 20, 1), ("conv32x3", "pool3", "conv8x1", 5)),
}


def assert_trains_as_torch(engine, topology, steps=4, batch_size=6):
    data = create_random_dataset(0.7, size=topology.image[:2], channels=topology.image[2])
    options = {name: getattr(topology, name) for name in ("layers", "image", "hidden", "biases")}
    options |= {"steps": steps, "batch_size": batch_size, "eta": 0.05, "momentum": 0.5, "l2": 0}
    reference_steps = create_default_step_runner(data, **options)
    network = reference_steps.module.network
    optimiser = torch.optim.SGD(network.parameters(), lr=0.05, momentum=0.5)
    for rows in next(reference_steps.generate_inputs(range(steps))).rows:
        images, labels = reference_steps.get_batch(rows)
        optimiser.zero_grad()
        reference.compute_cost(
            topology, compute_reference_logits(network, images / 255), torch.eye(5)[labels]
        ).backward()
        optimiser.step()
    torch.testing.assert_close(
        train_with_engine(engine, data, **options)[0], sort_tensors(network.state_dict()), rtol=1e-4, atol=2e-5
    )


@pytest.mark.parametrize("engine", ["fused", "function"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_engine_matches_torch(engine, case):
    assert_trains_as_torch(engine, create_topology(*case))


@pytest.mark.slow
@settings(max_examples=60)
@given(STACKS)
def test_the_fused_engine_matches_torch_on_random_stacks(topology):
    assert_trains_as_torch("fused", topology, steps=2)


@pytest.mark.parametrize("name", ["lenet", "odd, with norms", "residual"])
def test_compiled_inference_matches_torch(name):
    topology = create_topology(*CASES[name])
    network, images = (
        Network(topology, seed=0),
        torch.from_numpy(create_random_dataset(0.7, 600, topology.image[:2]).train.images),
    )
    network(images)  # so that the running averages are not their first
    inference = Inference(topology)
    torch.testing.assert_close(
        inference.compute_logits(network, images), compute_reference_logits(network, images / 255, training=False)
    )
    assert inference._programs[torch.uint8]


@settings(max_examples=60)
@given(STACKS)
def test_inference_crops_only_pixels_outside_every_window(topology):
    network, images = Network(topology, seed=0), torch.rand(3, topology.input_size, generator=torch.manual_seed(0))
    expected = compute_reference_logits(network, images, training=False)
    torch.testing.assert_close(Inference(topology).compute_logits(network, images), expected, rtol=1e-4, atol=1e-4)


def test_two_stages_of_three_by_three_see_26_of_28_pixels():
    assert crop_topology(Topology((784, "conv4x3", "pool2", "norm", "conv4x3", "pool2", 10))).image == (26, 26, 1)


def test_bf16_stays_close_to_float32(monkeypatch):
    """Large enough that patches are packed: along their channels going up, and across images for BP4."""
    monkeypatch.setattr(winograd, "generate_tile_sizes", lambda _: [])
    data, layers = create_random_dataset(0.7, size=(12, 12)), (144, "conv32x3", "conv32x3", "avgpool2", "conv32x1", 5)
    options = {"layers": layers, "hidden": "tanh", "batch_size": 128, "steps": 3, "eta": 0.05}
    start = get_weights(create_engine("function", create_default_step_runner(data, **options)))
    rounded, exact = (
        train_with_engine("fused", data, precision=precision, **options)[0] for precision in ("bf16", "float32")
    )
    for actual, expected, first in zip(rounded, exact, start, strict=True):
        assert reference.compute_relative_distance(actual - first, expected - first) < 0.02
