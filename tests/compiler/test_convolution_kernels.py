"""The CPU backend's convolution kernels, against torch's convolutions in float64."""

import random
from itertools import product
from math import inf

import numpy as np
import pytest
import torch
from compiling import randomize_plans
from torch import nn
from torch.nn import functional
from training_kit import create_default_step_runner, create_engine, create_random_dataset, get_weights, run

import mnist_bp
from mnist_bp.compiler.cpu import convolution_planning, direct, winograd
from mnist_bp.compiler.cpu.memory import Arena
from mnist_bp.compiler.cpu.program import Program
from mnist_bp.compiler.geometry import Geometry, TensorRole, match_patches
from mnist_bp.compiler.graph import PLAIN_MATMUL
from mnist_bp.compiler.tracing import trace_step
from mnist_bp.compiler.views import View
from mnist_bp.core.windows import WindowGeometry, to_rows
from mnist_bp.nn.functions import Conv2dFunction

TILE_AND_KERNEL_SIZES = [(m, r) for m, r in product(range(2, 6), repeat=2) if m + r <= 7]
GRADIENTS = {TensorRole.IMAGES, TensorRole.FILTERS}


def list_results(program, is_winograd=True):
    convolutions = [kernel.spec.convolutions[0] for kernel in program.kernels if kernel.spec.convolutions]
    return {each.result for each in convolutions if bool(each.tile_size) == is_winograd}


@pytest.fixture
def prefer_winograd(monkeypatch):
    monkeypatch.setattr(direct, "generate_tiles", lambda *_: [(inf,)])


@pytest.fixture
def prefer_direct_sums(monkeypatch):
    monkeypatch.setattr(winograd, "generate_tile_sizes", lambda _: [])
    monkeypatch.setattr(convolution_planning, "_MATMUL_SLOWDOWN", inf)


def assert_matches_float64(
    image_shape, filter_shape, padding, seed, max_error, thread_count=1, stride=(1, 1), density=1
):
    """Compile the forward pass, BP2 and BP4 of one convolution, and return the program. `density` is that of δ."""
    generator, geometry = torch.manual_seed(seed), WindowGeometry(filter_shape[2:], stride, padding)
    shapes = image_shape, filter_shape, (image_shape[0], filter_shape[0], *geometry.count_windows(image_shape[2:]))
    tensors = [torch.randn(shape, generator=generator).to(memory_format=torch.channels_last) for shape in shapes]
    tensors[2] *= torch.rand(shapes[2], generator=generator) < density
    state = [to_rows(tensors[0].relu_()), *tensors[1:]]  # a matrix of pixels, as a layer's output is

    def compute_products(convolve, images, filters, delta):
        images, filters = (x.detach().requires_grad_() for x in (images, filters))
        z = convolve(images, filters)
        return [x.movedim(1, -1) for x in (z, *torch.autograd.grad(z, (images, filters), delta))]

    def step(_):
        return compute_products(lambda *arguments: Conv2dFunction.apply(*arguments, None, geometry), *tensors)

    program = Program(trace_step(step, [torch.zeros(1)], state), Arena(), thread_count)
    results = program.run([torch.zeros(2)])  # the second step finds the first one's values in the scratch memory
    in_float64 = compute_products(
        lambda *xs: functional.conv2d(*xs, None, stride, padding), *(x.double() for x in tensors)
    )
    for actual, expected in zip(results, in_float64, strict=True):
        assert (actual[1].flatten() - expected.flatten()).norm() < max_error * expected.norm()
    return program


@pytest.mark.parametrize("tile_size, kernel_size", TILE_AND_KERNEL_SIZES)
def test_the_transforms_compute_a_correlation(tile_size, kernel_size):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=tile_size + kernel_size - 1), rng.normal(size=kernel_size)
    images, outputs, filters = (winograd.get_transform(tensor, tile_size, kernel_size) for tensor in TensorRole)
    np.testing.assert_allclose(outputs.T @ (filters @ weights * (images @ x)), np.correlate(x, weights), atol=1e-13)


def test_rounding_errors_stay_within_those_of_float32_sums():
    """torch's float32 convolutions have relative errors of 1e-7 to 4e-7 here."""
    program = assert_matches_float64((32, 32, 26, 26), (32, 32, 3, 3), (0, 0), seed=0, max_error=1.5e-6)
    assert list_results(program) == set(TensorRole)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 40))])
def test_any_geometry_tile_and_plan_stays_within_bounds(seed, emulate_cpu, prefer_winograd, monkeypatch):
    emulate_cpu((512, 256, 128)[seed % 3])
    rng = random.Random(seed)
    tile_size, kernel_size = zip(*rng.choices(TILE_AND_KERNEL_SIZES, k=2), strict=True)
    monkeypatch.setattr(winograd, "generate_tile_sizes", lambda _: [tile_size])
    monkeypatch.setattr(convolution_planning, "_MIN_WINOGRAD_SPEEDUP", 0)
    randomize_plans(monkeypatch, seed)
    channel_count, filter_count = rng.choices([2, 7, 16, 19, 40], k=2)
    image_shape = rng.choice([1, 2, 7]), channel_count, *(size + rng.randint(1, 12) for size in kernel_size)
    padding = tuple(rng.randrange(size) for size in kernel_size)
    filter_shape = filter_count, channel_count, *kernel_size
    program = assert_matches_float64(image_shape, filter_shape, padding, seed, 3e-6, 1 + seed % 3)
    assert list_results(program) == set(TensorRole)


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 60))])
def test_direct_sums_of_any_geometry_and_plan_stay_within_bounds(seed, emulate_cpu, prefer_direct_sums, monkeypatch):
    emulate_cpu((512, 256, 128)[seed % 3])
    rng = random.Random(seed)
    randomize_plans(monkeypatch, seed)
    channel_count, filter_count = rng.choices([2, 3, 7, 16, 19, 70], k=2)
    kernel_size = rng.choices(range(2, 8), k=2)
    stride, padding = zip(
        *((rng.randint(1, min(3, size - 1)), rng.randrange(size)) for size in kernel_size), strict=True
    )
    image_shape = rng.choice([1, 2, 7, 23]), channel_count, *(size + rng.randint(3, 14) for size in kernel_size)
    filter_shape, density = (filter_count, channel_count, *kernel_size), rng.choice([0.1, 0.5, 1])
    program = assert_matches_float64(image_shape, filter_shape, padding, seed, 2e-6, 1 + seed % 4, stride, density)
    assert list_results(program, is_winograd=False) == GRADIENTS


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
@pytest.mark.parametrize("is_winograd", [True, False])
def test_tiles_threads_and_vector_widths_change_no_bit(is_winograd, seed, emulate_cpu, monkeypatch, request):
    request.getfixturevalue("prefer_winograd" if is_winograd else "prefer_direct_sums")
    layers = (
        (156, "conv17x3", "norm", "res17x3", "conv24x3", "pool2", "norm", 5)
        if is_winograd
        else (156, "conv19x4p1", "conv9x3s2p1", "pool2", 5)
    )
    options = {"layers": layers, "image": (12, 13, 1), "batch_size": 7, "steps": 3, "eta": 0.05}

    def train(thread_count):
        steps = create_default_step_runner(create_random_dataset(0.7, size=(12, 13)), **options)
        history = run(engine := create_engine("fused", steps, thread_count))
        assert list_results(engine._programs[7], is_winograd) == (set(TensorRole) if is_winograd else GRADIENTS)
        return get_weights(engine), history

    expected = train(1)
    if seed:  # compiling with bounds checks takes three times as long
        emulate_cpu((512, 256)[seed % 2])
    randomize_plans(monkeypatch, seed)
    torch.testing.assert_close(train(2 + seed % 3), expected, rtol=0, atol=0)


def test_a_users_module_gets_winograds_algorithm_and_trains_like_torch(prefer_winograd):
    def create_module():
        torch.manual_seed(0)
        convolutions = nn.Conv2d(3, 16, 3), nn.Tanh(), nn.Conv2d(16, 24, (3, 4), padding=(1, 0)), nn.MaxPool2d(2)
        module = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(24 * 6 * 4, 5))
        return module, torch.optim.SGD(module.parameters(), 0.1)

    (module, optimizer), (expected, expected_optimizer) = create_module(), create_module()
    step, programs = mnist_bp.compile_step(module, functional.cross_entropy, optimizer), []
    run_steps = Program._run_steps
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Program, "_run_steps", lambda self, count: programs.append(self) or run_steps(self, count))
        for x in torch.randn(4, 10, 3, 14, 14):
            step(x, labels := torch.arange(10) % 5)
            expected_optimizer.zero_grad()
            functional.cross_entropy(expected(x), labels).backward()
            expected_optimizer.step()
    assert step.backend == "llvm" and list_results(programs[-1]) == set(TensorRole)
    torch.testing.assert_close(module.state_dict(), expected.state_dict())


def test_few_channels_and_large_kernels_keep_the_direct_matmul():
    assert convolution_planning.choose_tile_size(Geometry(128, (26, 26), (3, 3), 32), 32, PLAIN_MATMUL) == (4, 4)
    assert convolution_planning.choose_tile_size(Geometry(128, (28, 28), (3, 3), 1), 32, PLAIN_MATMUL) is None
    assert convolution_planning.choose_tile_size(Geometry(128, (28, 28), (7, 7), 32), 32, PLAIN_MATMUL) is None


def test_the_zeros_behind_a_maximum_are_skipped_and_change_nothing():
    options = {"layers": (324, "conv16x5", "pool2", "conv32x5", "pool2", 5), "image": (18, 18, 1), "eta": 0.05}
    engines = [
        create_engine(kind, create_default_step_runner(create_random_dataset(0.7, size=(18, 18)), **options))
        for kind in ("fused", "function")
    ]
    torch.testing.assert_close(*[(run(engine), get_weights(engine)) for engine in engines], rtol=1e-4, atol=1e-5)
    sparse = [kernel.spec.convolutions for kernel in engines[0]._programs[13].kernels if kernel.sparse]
    expected = [TensorRole.IMAGES, TensorRole.FILTERS, TensorRole.FILTERS]
    assert [each.result for convolutions in sparse for each in convolutions] == expected


def test_strided_patches_are_matched_and_dilated_ones_are_not():
    geometry = Geometry(2, (9, 9), (3, 3), 4)
    assert match_patches(geometry.patches, (162, 4)) == geometry
    assert match_patches(
        View.create(0, [(2, 324), (4, 72), (4, 8)], [(3, 36), (12, 1)]), (162, 4)
    ) == geometry._replace(stride=(2, 2))
    assert match_patches(View.create(0, [(2, 324), (5, 36), (7, 4)], [(3, 72), (12, 1)]), (162, 4)) is None
