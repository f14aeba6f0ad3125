"""The GPU report and its baselines, with the CPU as the device. Nothing here asserts on a time."""

import os
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from samples import ROOT

from benchmarks.autograd_baseline import RandomDistortion
from benchmarks.gpu import jobs
from benchmarks.gpu.cases import COMPILED_GRAPH, FUSED, GRAPH, IMPLEMENTATIONS, SCAN, VMAP, Case, Result
from benchmarks.gpu.graph_baseline import GraphedLoop
from benchmarks.gpu.report import Report, format_row
from benchmarks.gpu.runner import Runner
from benchmarks.workload import Workload
from mnist_bp import Network, Optimizer


@pytest.fixture(autouse=True)
def _restore_cudnn_flags():
    with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled):
        yield


def build_loop(implementation, workload):
    if implementation in (GRAPH, COMPILED_GRAPH):
        return GraphedLoop(workload, 2, compiled=implementation == COMPILED_GRAPH)
    pytest.importorskip("jax")
    from benchmarks.jax_baseline import UnrolledScan

    return UnrolledScan(workload, 2, model_count=3 if implementation == VMAP else None)


def train_reference(workload, indices, etas):
    """Return the first weight matrix after these steps of mnist-bp's own network and optimizer."""
    settings, network = workload.settings, Network(workload.settings.topology)
    for w, initial in zip(network.weights, workload.weights, strict=True):
        w.data = torch.tensor(initial.T)
    weight_ids = {*map(id, network.weights)}
    groups = [
        {"params": list(network.weights), "l2": workload.l2_coefficient, "weight_decay": settings.weight_decay},
        {"params": [w for w in network.parameters() if id(w) not in weight_ids]},
    ]
    groups = [group for group in groups if group["params"]]
    optimizer = Optimizer(groups, lr=1.0, momentum=settings.momentum, nesterov=settings.nesterov)
    for batch, eta in zip(indices, etas, strict=True):
        for group in optimizer.param_groups:
            group["lr"] = float(eta)
        optimizer.zero_grad()
        x, y = torch.tensor(workload.x[batch]), torch.tensor(workload.y[batch])
        network.cost(network(x), y, settings.label_smoothing).backward()
        optimizer.step()
    return network.weights[0].detach().T.numpy()


@pytest.mark.parametrize("recipe", ["shallow", "quadrants", "sprint"])
@pytest.mark.parametrize(
    "implementation, stance",
    [
        (GRAPH, "default"),
        (COMPILED_GRAPH, "force_eager"),
        pytest.param(COMPILED_GRAPH, "default", marks=pytest.mark.slow),
        (SCAN, "default"),
        (VMAP, "default"),
    ],
)
def test_baseline_follows_the_recipe(implementation, stance, recipe, small_file):
    options = {"recipe": recipe, "data": str(small_file), "batch_size": 8}
    if implementation == GRAPH:
        options["weight_decay"] = 0  # the fused SGD replaces it with an L2 term
    workload = Workload.from_options(options)
    indices, etas = workload.draw_indices(4).astype(np.int32), workload.get_learning_rates(0, 4)
    with torch.compiler.set_stance(stance):
        loop = build_loop(implementation, workload)
        loop.train(indices, etas)
    actual = np.asarray(loop.get_first_weights())
    expected = np.broadcast_to(train_reference(workload, indices, etas), actual.shape)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("implementation", [GRAPH, SCAN])
@pytest.mark.parametrize("recipe, disabled", [("quick", "elastic"), ("dropout", "input_dropout")])
def test_baseline_augments_its_samples(implementation, recipe, disabled, small_file):
    workload = Workload.from_options({"recipe": recipe, "data": str(small_file), "layers": (784, 10), "batch_size": 8})
    costs = []
    for settings in (workload.settings, replace(workload.settings, **{disabled: 0})):
        torch.manual_seed(0)
        loop = build_loop(implementation, replace(workload, settings=settings))
        costs.append(loop.train(workload.draw_indices(2), np.zeros(2, np.float32)))
    assert costs[0] != pytest.approx(costs[1], abs=1e-4)


@pytest.mark.parametrize("options", [{"recipe": "quick"}, {"flip": True}, {"erase": 1.0}], ids=str)
def test_both_libraries_distort_by_the_same_amount(options, small_file):
    jax = pytest.importorskip("jax")
    from benchmarks.jax_baseline import distort_images

    workload = Workload.from_options({"data": str(small_file), **options})
    x = np.tile(workload.x, (10, 1))
    torch.manual_seed(0)
    from_torch = RandomDistortion(workload)(torch.tensor(x)).numpy()
    from_jax = np.asarray(distort_images(workload, jax.random.PRNGKey(0), x))
    torch_change, jax_change = (np.abs(images - x).mean() for images in (from_torch, from_jax))
    assert torch_change > (0.03 if "erase" in options else 0.05) and jax_change == pytest.approx(torch_change, rel=0.05)


@pytest.mark.slow
def test_the_report_runs_in_a_source_tree(tmp_path):
    pytest.importorskip("jax")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["TORCH_COMPILE_DISABLE"] = "1"  # Inductor is covered by the slow tests above
    arguments = ["--device", "cpu", "--recipes", "shallow", "--steps", "4"]
    command = [sys.executable, ROOT / "scripts/benchmark_gpu.py", *arguments]
    finished = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
    assert finished.returncode == 0 and not finished.stderr, finished.stdout + finished.stderr
    report = (tmp_path / "gpu-report.md").read_text("utf-8")
    for implementation in IMPLEMENTATIONS:
        assert f" {implementation} " in finished.stdout and f"| {implementation} " in report
    assert "launches a step" in report and "deselected" in report and "FAILED" not in report


def simulate_setup(case, _directory):
    if case.recipe == "raises":
        raise ValueError("planted failure\nwith a second line")
    if case.recipe == "crashes":
        os.write(2, b"last output\n")
        os._exit(3)


def simulate_timing(case):
    if case.recipe == "hangs":
        time.sleep(600)
    return jobs.Timing(1e-5, "measured")


def test_the_runner_continues_after_failures(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "prepare_case", simulate_setup)
    monkeypatch.setattr(jobs, "time_case", simulate_timing)
    monkeypatch.setattr("benchmarks.gpu.runner._MEASUREMENT_TIMEOUT", 2.0)
    cases = [Case(recipe, GRAPH, use_cuda=False) for recipe in ("raises", "crashes", "hangs", "works")]
    results = list(Runner(tmp_path, time.monotonic() + 600, 300).run_cases(cases))
    assert [format_row(result)[-1] for result in results] == [
        "FAILED: ValueError: planted failure",
        "FAILED: The worker process exited during a call, with status 3.",
        "FAILED: simulate_timing timed out after 2 s.",
        "measured",
    ]
    assert "last output" in Report({}, results=results).format_markdown()
    (late,) = Runner(tmp_path, time.monotonic() - 1, 300).run_cases([Case("late", GRAPH, use_cuda=False)])
    assert late.error.startswith("Not started")


@pytest.mark.parametrize("accuracy, outcome", [(0.992, "reached"), (0.989, "did not reach")])
def test_the_summary_compares_with_the_fastest_single_model_baseline(accuracy, outcome):
    times = {FUSED: 10e-6, GRAPH: 50e-6, SCAN: 30e-6, VMAP: 16e-6, COMPILED_GRAPH: None}
    results = [Result(Case("sprint", name, True), step_seconds=seconds) for name, seconds in times.items()]
    results[0].fit_result = {"seconds": 0.15, "test_accuracy": accuracy}
    lines = Report({}, results=results).format_summary().splitlines()
    assert lines[2].replace("|", "").split() == ["sprint", "10.0", SCAN, "30.0", "3.00", "2.0"]
    assert f"{outcome} 99% in 0.150 s" in lines[-1]


def test_kernels_are_totalled_by_name_and_grid():
    events = [
        {"cat": "kernel", "name": "k", "dur": dur, "args": {"grid": [grid]}} for grid, dur in [(1, 2), (1, 4), (8, 10)]
    ]
    kernels = jobs.summarize_trace([*events, {"cat": "cuda_runtime", "name": "cudaGraphLaunch", "dur": 99}], 2)
    assert kernels == [("k [8]", 0.5, 5e-6), ("k [1]", 1.0, 3e-6)]
