"""The GPU backend without a GPU: results in Triton's interpreter, and compilation for real devices."""

import json
import re
import time
from math import inf, nan
from unittest.mock import patch

import pytest
import torch
from compiling import swap
from hypothesis import given, settings
from hypothesis import strategies as st
from test_operations import BINARY, EDGE_VALUES, INTEGER, MATRIX, UNARY
from training_kit import (
    EVERYTHING,
    assert_same_training,
    create_random_dataset,
    get_weights,
    load_run_state,
    run,
    train_with_engine,
)
from triton_kit import (
    H100,
    assert_compiles,
    build_engine,
    build_program,
    build_recipe_program,
    check_memory_accesses,
    get_recipe,
    run_on_triton,
)

import mnist_bp
from mnist_bp.compiler.gpu import baseline, codegen, grid_reduction, launches
from mnist_bp.compiler.gpu.tiling import DeviceProperties
from mnist_bp.compiler.graph import BufferRole, CompileError, Graph, UnsupportedOperation
from mnist_bp.compiler.tracing import TracedGraph
from mnist_bp.compiler.verification import TOLERANCES, verify_program
from mnist_bp.compiler.views import View
from mnist_bp.config.recipes import RECIPES

triton = pytest.importorskip("triton")

#: A T4, an A100, an H100 and an RTX 5090.
DEVICES = [DeviceProperties(75, 40), DeviceProperties(80, 108), H100, DeviceProperties(120, 170)]
SHAPES = {
    "plain": {},
    "everything": EVERYTHING | {"steps": 5, "layers": (63, 17, 5)},
    "one sample": {"batch_size": 1},
    "width 1": {"layers": (63, 1, 1, 5), "hidden": "tanh"},
    "no hidden layer": {"layers": (63, 5), "output": "softmax"},
    "wider than a tile": {"layers": (63, 65, 130, 5), "batch_size": 17, "hidden": "gelu", "l1": 0.1},
    "a long batch": {"layers": (63, 3, 5), "batch_size": 291, "steps": 2},
    "external": {"layers": (3, 17, 6, 9, 5), "external": (20, 0, 43, 0), "biases": False},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_matches_function_engine(properties, dataset=None, **options):
    engine = build_engine(properties, dataset, **options)
    with check_memory_accesses() as launches_seen:
        history = run(engine)
    assert launches_seen
    assert_same_training((get_weights(engine), history), train_with_engine("function", dataset, **options))


def assert_matches_torch(function, *values, rtol=1e-6, atol=1e-37):
    expected = function(*values).float()
    with check_memory_accesses():
        (result,) = run_on_triton(lambda *given: [function(*given)], *values)
    torch.testing.assert_close(result.reshape(expected.shape), expected, rtol=rtol, atol=atol, equal_nan=True)


# Interpreted.


@pytest.mark.parametrize("options", SHAPES.values(), ids=SHAPES)
def test_odd_shapes_match_function_engine(options):
    assert_matches_function_engine(H100, **{"steps": 3} | options)


def narrow_layer(layer):
    return re.sub(r"(conv|res)\d+", r"\g<1>3", layer) if isinstance(layer, str) else min(layer, 19)


def is_convolutional(name):
    return any(isinstance(layer, str) for layer in RECIPES[name].get("layers", ()))


@pytest.mark.parametrize(
    "name", [name if name in ("shallow", "quadrants", "sprint") else slow(name) for name in RECIPES]
)
def test_narrow_recipe_matches_function_engine(name):
    first, *others = get_recipe(name)[1]["layers"]
    size = {"batch_size": 4, "steps": 1} if is_convolutional(name) else {"batch_size": 9, "steps": 2}
    dataset, options = get_recipe(name, layers=(first, *map(narrow_layer, others)), precision="float32", **size)
    assert_matches_function_engine(DeviceProperties(90, 2), dataset, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_full_width_recipe_matches_function_engine(name):
    # The other recipes' full batches would take the interpreter many minutes.
    batch = {} if name in ("shallow", "quadrants", "quick") else {"batch_size": 8}
    dataset, options = get_recipe(name, steps=2, precision="float32", **batch)
    assert_matches_function_engine(H100, dataset, **options)


@pytest.mark.parametrize(
    "layers",
    [
        ("conv2x2", "conv3x2p1", "pool2", "norm"),
        ("conv2x1", "conv3x3s2", "norm"),
        slow(("conv3x3p1", "avgpool2", "conv2x2s2", "layernorm", 7)),
        slow(("conv2x2", "res2x3", "globalavgpool")),
        slow(("conv17x1", "norm", "conv2x3s2p1", "pool3", 7, "norm")),
    ],
    ids=lambda layers: ",".join(map(str, layers)),
)
def test_convolutions_match_function_engine(layers):
    dataset = create_random_dataset(size=(6, 6), density=1)
    assert_matches_function_engine(H100, dataset, layers=(36, *layers, 5), batch_size=3, steps=2, eta=0.05)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 150), max_size=3),
    st.integers(1, 80),
    st.integers(2, 70),
    st.sampled_from([{}, EVERYTHING | {"optimizer": "sgd"}, {"output": "softmax", "cost": "cross-entropy"}]),
    st.sampled_from([DeviceProperties(75, 1), DeviceProperties(90, 8), H100]),
)
def test_random_shapes_match_function_engine(widths, batch, classes, options, properties):
    dataset = create_random_dataset(size=(17, 19), classes=classes)
    options = options | {"layers": (323, *widths, classes), "batch_size": batch, "steps": 3, "hidden": "tanh"}
    assert_matches_function_engine(properties, dataset, **options)


@pytest.fixture
def bf16_interpreter(monkeypatch):
    """The interpreter stores a bfloat16 as its raw bits, so its `dot` is patched to decode them."""
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    def dot(a, b, total, *_):
        a, b = ((operand.data.astype("uint32") << 16).view("float32") for operand in (a, b))
        return TensorHandle(a @ b + total.data, total.dtype.scalar)

    monkeypatch.setattr(interpreter_builder, "create_dot", dot)


@pytest.mark.parametrize("layers", [(64, 300, 5), (64, "conv2x2", "conv3x2", "pool2", "norm", 5)], ids=str)
def test_bf16_copies_follow_their_float32_originals(layers, bf16_interpreter):
    """A block updates the weights' copies in place, whereas each single step converts them again."""
    options = {"layers": layers, "batch_size": 5, "sampling": "replacement", "hidden": "tanh", "momentum": 0.5}
    engine = build_engine(DeviceProperties(90, 2), create_random_dataset(size=(8, 8), density=1), "bf16", **options)
    (program,), inputs, state = engine._programs.values(), engine._create_trial_inputs(5), engine.steps.state
    assert program.plan.setup
    with patch.dict(TOLERANCES, bf16=0.1), check_memory_accesses():
        verify_program(program, engine._step, inputs, state, "bf16")
    baseline.verify_block(program, inputs, state, 2)


def test_bf16_matmul_rounds_only_its_operands(bf16_interpreter):
    x, y = torch.randn(2, 20, 70, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    (product,) = run_on_triton(lambda x, y: [(x * 1.001).bfloat16() @ y.bfloat16().T], x, y)
    torch.testing.assert_close(product, x @ y.T)


def test_elementwise_ops_match_torch():
    pairs = [
        column.reshape(len(EDGE_VALUES), -1) for column in torch.cartesian_prod(EDGE_VALUES, EDGE_VALUES).T.contiguous()
    ]
    numbers = torch.tensor([0, 1, -1, 77, -123456, 2**31 - 1, -(2**31)], dtype=torch.int32)
    for functions, values in ((UNARY, [EDGE_VALUES]), (BINARY, pairs), (INTEGER, [numbers])):
        for function in functions.values():
            assert_matches_torch(function, *(value.clone() for value in values))


@pytest.mark.parametrize("function", MATRIX.values(), ids=MATRIX)
def test_matrix_op_matches_torch(function):
    x, y = (each.clone() for each in torch.randn(2, 5, 21, generator=torch.Generator().manual_seed(0)))
    y[2, 3], y[3, 20] = inf, -inf
    assert_matches_torch(function, x, y, atol=1e-5)


@pytest.mark.parametrize("function", [lambda x: x.T @ x, lambda x: x.sum(0), lambda x: (x - 9).amax(0), torch.sum])
@pytest.mark.parametrize("row_count, scale", [(1501, 1), slow(20_001, 0.25)])
def test_split_k_matches_torch(function, row_count, scale):
    x = scale * torch.randn(row_count, 3, generator=torch.Generator().manual_seed(0))
    assert_matches_torch(function, x, atol=2e-4, rtol=1e-5)


def test_either_operand_may_be_uint8():
    x = torch.randint(256, (20, 20), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert_matches_torch(lambda x: (x / 255) @ (x.T / 3), x, rtol=1e-5)


def test_operand_may_be_image_patches():
    images, filters = torch.randn(3, 6 * 7), torch.randn(2 * 3, 4)
    graph = Graph()
    x, w = (graph.add_buffer(BufferRole.STATE, tensor) for tensor in (images, filters))
    patches = graph.view(x, View.create(0, [(3, 42), (5, 7), (5, 1)], [(2, 7), (3, 1)]))
    result = graph.add_buffer(BufferRole.RESULT, torch.empty(75, 4))
    with check_memory_accesses():
        (actual,) = build_program(TracedGraph(graph, [(graph.matmul(patches, w), result)], [])).run([torch.zeros(1)])
    expected = torch.conv2d(images.view(3, 1, 6, 7), filters.T.reshape(4, 1, 2, 3))
    torch.testing.assert_close(actual[0], expected.permute(0, 2, 3, 1).reshape(75, 4))


def test_overwritten_state_stays_live_until_last_use():
    actual, expected = ([torch.randn(40, 40, generator=torch.Generator().manual_seed(k)) for k in (0, 1)] for _ in "ab")
    with check_memory_accesses():
        torch.testing.assert_close((run_on_triton(swap, *actual), actual), (swap(*expected), expected))


def test_unsupported_op_raises(monkeypatch):
    monkeypatch.delitem(codegen._FORMULAS, "exp")
    with pytest.raises(UnsupportedOperation, match="'exp' on a GPU"):
        run_on_triton(lambda x: [x.exp()], torch.tensor([nan]))


@pytest.mark.parametrize(
    "fault, message",
    [
        ((launches, "_can_chain", lambda earlier, later: earlier.shape[0] == later.shape[0]), "two blocks race"),
        ((grid_reduction, "BARRIER", "pass"), "two blocks race"),
        ((codegen, "BARRIER", "pass"), "a barrier is missing"),
        ((codegen, "combine_masks", lambda row, column: ""), "out of bounds"),
    ],
)
def test_memory_checker_detects_injected_fault(fault, message, monkeypatch):
    monkeypatch.setattr(*fault)
    with pytest.raises(Exception, match=message), check_memory_accesses():
        run_on_triton(
            lambda x, y: [(x @ x).T @ x, (x @ x).sum(1, keepdim=True) * x, x.add_(1), y.sum(0)],
            torch.ones(20, 20),
            torch.ones(20_000, 3),
        )


def test_block_is_bit_identical_to_single_steps():
    engine = build_engine(H100, layers=(63, 5), dropout=0.2, input_dropout=0.2)
    (program,), trials, state = engine._programs.values(), engine._create_trial_inputs(13), engine.steps.state
    baseline.verify_block(program, trials, state, 3)
    program._replays[2] = program._replays[1]
    with pytest.raises(CompileError, match="a block of 3"):
        baseline.verify_block(program, trials, state, 3)


def test_interpreted_fit_resumes_exactly(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    train = create_random_dataset().train
    options = {"data": (train.images, train.labels), "layers": (63, 8, 5), "batch_size": 7, "dashboards": False}
    options |= {"dropout": 0.2, "momentum": 0.5, "eta": 0.1, "validation": 0, "eval_every": 4}
    whole = mnist_bp.fit(out="whole", steps=4, gpus=1, **options)
    result = json.loads((whole.run / "result.json").read_text())
    assert [result[key] for key in ("engine", "backend", "device")] == ["fused", "triton", "cpu"]
    assert 1 <= result["kernels_per_step"] <= 12
    mnist_bp.fit(out="resumed", steps=1, gpus=1, **options)
    resumed = mnist_bp.fit(resume="resumed", steps=4, data=options["data"])
    torch.testing.assert_close(load_run_state(resumed.run).last, load_run_state(whole.run).last, rtol=0, atol=0)
    on_the_cpu = mnist_bp.fit(out="cpu", steps=4, engine="function", **options)
    assert_same_training(load_run_state(whole.run).last, load_run_state(on_the_cpu.run).last)


# Compiled.


@pytest.mark.parametrize("name, max_count", [("shallow", 3), ("quick", 7), ("sprint", 24), slow("conv", 45)])
def test_launch_count_per_step(name, max_count):
    program, launches_seen = build_recipe_program(name, H100), []
    program.capture_steps(dict.fromkeys(program.kernels, lambda *steps: launches_seen.append(steps)), 2)()
    assert len(launches_seen) == program.kernels_per_step + len(program.plan.each_step)
    assert len(program.plan.each_step) <= max_count
    assert program.kernels_per_step <= max(max_count, 13)


@pytest.mark.parametrize("properties", DEVICES, ids=lambda properties: f"sm_{properties.capability}")
@pytest.mark.parametrize("name", [name if name == "shallow" else slow(name) for name in RECIPES])
def test_recipe_compiles_within_device_limits(name, properties):
    assert_compiles(build_recipe_program(name, properties))


@pytest.mark.slow
@pytest.mark.parametrize("properties", DEVICES, ids=lambda properties: f"sm_{properties.capability}")
@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_odd_and_large_shapes_compile_within_device_limits(properties, precision):
    large = [EVERYTHING | {"layers": (63, 2048, 2048, 5), "sampling": "replacement"}, {"batch_size": 100_000}]
    for options in [*SHAPES.values(), *large]:
        for program in build_engine(properties, precision=precision, **options)._programs.values():
            assert_compiles(program)


def test_compilation_is_announced_once_and_cached(monkeypatch, tmp_path, capsys):
    from mnist_bp.compiler.gpu import jit
    from mnist_bp.compiler.gpu import program as program_module

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    (program,) = build_engine(H100)._programs.values()
    requests = [program.build_request(program.plan.launches[-1], program.configs[-1])]
    for line_count in (1, 0):
        program_module._compile_missing_kernels(requests)
        assert capsys.readouterr().err.count("Compiling") == line_count and jit.is_cached(requests[0])


def test_compile_pool_survives_an_error_and_stops_at_its_deadline(monkeypatch, tmp_path):
    from mnist_bp.compiler.gpu.compile_pool import CompilePool

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    (program,) = build_engine(H100)._programs.values()
    valid = program.build_request(program.plan.launches[-1], program.configs[-1])
    with CompilePool() as pool:
        assert list(pool.compile_kernels([valid._replace(num_warps=3), valid])) == [False, True]
        assert list(pool.compile_kernels([valid._replace(num_warps=2)], time.monotonic() + 0.01)) == []
    assert all(worker.returncode is not None for worker in pool._workers.values())
