"""The CPU backend: every vector width and plan, bounds checks and the compilation cache."""

import os
import random
import re
from unittest.mock import Mock

import llvmlite.binding as llvm
import pytest
import torch
from compiling import compile_function, compute, randomize_plans
from test_torch_modules import MODULES, assert_trains_like_torch
from training_kit import EVERYTHING, assert_same_training, create_random_dataset, train_with_engine, train_with_torch

from mnist_bp import Network, Topology
from mnist_bp.compiler.cpu import codegen, jit, planning, processor, threads
from mnist_bp.compiler.cpu.memory import Arena
from mnist_bp.compiler.cpu.program import Program
from mnist_bp.inference.forward import Inference


@pytest.mark.parametrize("bits", [512, 256, 128])
def test_each_vector_width_matches_torch_within_bounds(bits, emulate_cpu):
    emulate_cpu(bits)
    options = {**EVERYTHING, "sampling": "replacement", "layers": (63, 17, 1, 5), "hidden": "tanh", "output": "softmax"}
    assert_same_training(train_with_engine("fused", **options), train_with_torch(**options))
    for density in (0, 0.1, 1):
        assert_same_training(
            train_with_engine("fused", create_random_dataset(density)), train_with_torch(create_random_dataset(density))
        )


def test_bounds_check_detects_out_of_range_row(emulate_cpu):
    emulate_cpu()
    source = torch.zeros(9, 64)[:4]
    program = compile_function(lambda rows: source.index_select(0, rows) * 2, torch.tensor([0], dtype=torch.int32))
    program.run([torch.tensor([3])])
    with pytest.raises(IndexError):
        program.run([torch.tensor([4])])


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 24))])
def test_tiles_threads_and_skipped_zeros_change_no_bit(seed, emulate_cpu, monkeypatch):
    emulate_cpu((512, 256, 512, 128)[seed % 4])
    rng = random.Random(seed)
    widths = [rng.choice([1, 17, 64, 70, 130]) for _ in range(rng.randint(1, 3))]
    options = {"layers": (150, *widths, 5), "batch_size": rng.choice([1, 7, 37, 66]), "steps": 8}
    options |= rng.choice(
        [{}, {"precision": "bf16", "batch_size": 66}, {"external": (99, 51, 0, 0)[: len(widths) + 1]}]
    )
    data = create_random_dataset(rng.choice([0.05, 0.3]), size=(10, 15))
    expected = train_with_engine("fused", data, threads=1, **options)
    randomize_plans(monkeypatch, seed)
    torch.testing.assert_close(
        train_with_engine("fused", data, threads=2 + seed % 2, **options), expected, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "name", [name if name == "causal attention" else pytest.param(name, marks=pytest.mark.slow) for name in MODULES]
)
def test_torch_modules_stay_within_bounds_under_any_plan(name, emulate_cpu, monkeypatch):
    emulate_cpu((512, 256, 128)[len(name) % 3])
    randomize_plans(monkeypatch, len(name))
    assert_trains_like_torch(name, build_program=lambda traced: Program(traced, Arena(), 2))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_compiled_inference_follows_changing_weights_and_images(dtype, emulate_cpu):
    emulate_cpu()
    network = Network(Topology((63, 17, 5)), seed=0)
    inference = Inference(network.topology)
    for count in (513, 1201, 3):
        images = torch.from_numpy(create_random_dataset(samples=count).train.images)
        network.weights[0].data += 0.01
        actual = inference.compute_logits(network, images if dtype == torch.uint8 else images / 255)
        torch.testing.assert_close(actual, network(images / 255))
    assert inference._programs[dtype]


def test_cache_is_reused_and_survives_corruption(tmp_path, monkeypatch, capsys):
    compiled, original = [], jit._compile
    monkeypatch.setattr(jit, "_compile", lambda source: compiled.append(source) or original(source))

    def count_compilations(directory):
        """Return the number of kernels that a new process would compile with this cache directory."""
        monkeypatch.setenv("MNIST_BP_CACHE", str(directory))
        monkeypatch.setattr(jit, "_addresses", {})
        engine = jit._get_engine.__wrapped__()
        monkeypatch.setattr(jit, "_get_engine", lambda: engine)
        jit._get_engine.__wrapped__ = make_engine
        jit._notify_compiling.cache_clear()
        compiled.clear()
        assert compute(lambda x: x * 3, torch.ones(5)).tolist() == [3] * 5
        assert ("Compiling" in capsys.readouterr().err) == bool(compiled)
        return len(compiled)

    compute(lambda x: x + 1, torch.ones(1))  # the driver stays loaded
    capsys.readouterr()
    make_engine = jit._get_engine.__wrapped__
    assert count_compilations(tmp_path) == 1
    assert count_compilations(tmp_path) == 0
    (file,) = (tmp_path / "kernels").iterdir()
    for corrupted in (b"", file.read_bytes()[:-9], file.read_bytes()[:-1] + b"\x01"):
        file.write_bytes(corrupted)
        assert count_compilations(tmp_path) == 1
    assert count_compilations(tmp_path) == 0
    assert count_compilations(file / "not a directory") == 1


def test_cache_evicts_least_recently_used(tmp_path, monkeypatch):
    monkeypatch.setenv("MNIST_BP_CACHE", str(tmp_path))
    monkeypatch.setattr(jit, "MAX_CACHE_BYTES", 2500)
    (directory := tmp_path / "kernels").mkdir()
    files = [directory / f"f{age:040}" for age in range(5)] + [directory / "notes.txt"]
    for age, file in enumerate(files):
        file.write_bytes(bytes(1000))
        os.utime(file, (1e9 - age,) * 2)
    compute(lambda x: x * 12345, torch.ones(5))
    assert [file.exists() for file in files] == [True, True, False, False, False, True]


@pytest.mark.parametrize(
    "triple, name, core",
    [
        ("arm64-apple-darwin23.0.0", "apple-m1", processor.APPLE),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", processor.ARM),
        ("aarch64-unknown-linux-gnu", "oryon-1", processor.WIDE_ARM),
    ],
)
def test_arm_tiles_fill_registers_without_spills(triple, name, core, emulate_cpu, monkeypatch):
    """Plan and compile the default network's kernels for an Arm CPU, and inspect LLVM's assembly."""
    cases, plan = set(), planning._generate_candidates
    emulate_cpu()
    monkeypatch.setattr(
        planning, "_generate_candidates", lambda spec, *args: cases.add((spec, *args)) or plan(spec, *args)
    )
    train_with_engine(
        "fused",
        create_random_dataset(0.2, size=(28, 28)),
        layers=(784, 100, 100, 5),
        batch_size=100,
        steps=1,
        threads=1,
    )

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for call, value in (("get_process_triple", triple), ("get_host_cpu_name", name)):
        monkeypatch.setattr(llvm, call, Mock(return_value=value))
    monkeypatch.setattr(llvm, "get_host_cpu_features", llvm.FeatureMap)  # empty, as on a Mac
    monkeypatch.setattr(llvm.TargetMachine, "emit_object", llvm.TargetMachine.emit_assembly)
    monkeypatch.delenv("MNIST_BP_CHECK_BOUNDS")
    processor.get_host.cache_clear()
    planning.choose_kernel.cache_clear()
    assert processor.get_host().core == core
    assert "isb" in jit._compile(threads._emit_driver("driver"))
    max_accumulator_count = 0
    for kernel in {planning.choose_kernel(*case)[1] for case in list(cases) if case[0].is_matmul}:
        assembly = jit._compile(codegen.emit_kernel(kernel, "kernel"))
        assert not re.search(r"\bblr?\s", assembly), "the kernel calls an external function"
        innermost = re.findall(r"^(\.?LBB\w+):((?:\n\t.*)+?\s\1)$", assembly, re.MULTILINE)
        k_loops = [body for _, body in innermost if "fmla" in body and not re.search(r"fdiv|fcm|fsub", body)]
        assert k_loops and not any(re.search(r"\bq\d+, \[sp|\bmov(\.16b)?\tv", body) for body in k_loops)
        max_accumulator_count = max(max_accumulator_count, *(body.count("fmla") for body in k_loops))
    assert max_accumulator_count > 16
