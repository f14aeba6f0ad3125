"""The functions that run in a case's worker process. `prepare_case` comes first, and may run beside other cases."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from importlib import metadata
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import mnist_bp
from benchmarks.gpu.cases import COMPILED_GRAPH, FUNCTION, FUSED, SCAN, VMAP, VMAP_MODEL_COUNT, Case, KernelTime
from mnist_bp.config.recipes import Options

#: The other recipes are timed in full.
_SHORTENED_RUNS = {"best": {"epochs": 60}, "conv": {"epochs": 6}, "resnet": {"epochs": 3}}
_FUNCTION_ENGINE_STEP_COUNT = 10_000
_PROFILED_STEP_COUNT = 128
_MAX_REPEAT_COUNT = 3
_REPEAT_WITHIN_SECONDS = 4.0
#: The steps in one CUDA graph or unrolled loop body, and the blocks in a timed call.
_DENSE_BLOCKS, _CONVOLUTION_BLOCKS = (16, 64), (4, 50)
_LIBRARIES = ("torch", "triton", "jax", "lightning", "numpy")


class Environment(NamedTuple):
    description: dict[str, str]
    error: str = ""
    free_gpu_bytes: int | None = None
    has_bf16: bool = True


class Timing(NamedTuple):
    step_seconds: float
    details: str
    fit_result: dict[str, Any] | None = None


class BaselineLoop(Protocol):
    def train(self, indices: Any, etas: Any) -> float:
        """Take a step for each row of `indices`, synchronously, and return the mean cost of the last block."""


def inspect_environment(use_cuda: bool) -> Environment:
    import torch

    from mnist_bp.training.devices import diagnose_cuda_failure

    versions = {distribution.name: distribution.version for distribution in metadata.distributions()}
    description = {"system": f"{platform.platform()}, {os.cpu_count()} cores", "Python": platform.python_version()}
    description |= {name: versions.get(name, "not installed") for name in _LIBRARIES}
    if not use_cuda:
        return Environment({"device": "CPU"} | description)
    if failure := diagnose_cuda_failure():
        return Environment(description, ". ".join(filter(None, failure)))
    gpu = torch.cuda.get_device_properties()
    device = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs, {gpu.total_memory / 1e9:.0f} GB"
    description = {"device": device, "CUDA": str(torch.version.cuda)} | description
    return Environment(description, "", torch.cuda.mem_get_info()[0], torch.cuda.is_bf16_supported(False))


def run_pytest(directory: Path, arguments: Sequence[str]) -> int:
    return subprocess.run([sys.executable, "-u", "-m", "pytest", *arguments], cwd=directory).returncode


def prepare_case(case: Case, cache_directory: Path) -> None:
    """Load the libraries and the data, and compile into empty caches."""
    os.environ |= {
        "TRITON_CACHE_DIR": str(cache_directory / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(cache_directory / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # the cases already occupy the cores
        "MNIST_BP_CACHE": str(cache_directory / "setup"),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the cases share the GPU
        "JAX_PLATFORMS": "cuda" if case.use_cuda else "cpu",
    }
    if case.implementation not in (FUSED, FUNCTION):
        _build_baseline_run(case)()
        return
    # One epoch has every batch size that the recipe has.
    _fit(case, {"steps": case.step_count} if case.step_count else {"epochs": 1}, dashboards=False)
    # Choices that were timed while other cases used the GPU must not be reused.
    os.environ["MNIST_BP_CACHE"] = str(cache_directory / "timed")


def time_case(case: Case) -> Timing:
    if case.implementation not in (FUSED, FUNCTION):
        timings = [_build_baseline_run(case)() for _ in range(_MAX_REPEAT_COUNT)]
        return Timing(min(timing.step_seconds for timing in timings), timings[-1].details)
    step_count = case.step_count or (_FUNCTION_ENGINE_STEP_COUNT if case.implementation == FUNCTION else None)
    length = {"steps": step_count} if step_count else _SHORTENED_RUNS.get(case.recipe, {})
    start, results = time.monotonic(), [_fit(case, length)]
    while len(results) < _MAX_REPEAT_COUNT and time.monotonic() - start < _REPEAT_WITHIN_SECONDS:
        results.append(_fit(case, length))
    from benchmarks.measurements import describe_backend

    best = min(results, key=lambda result: result["seconds"])
    summary = f"{best['steps']:,} steps in {best['seconds']:.3f} s, test accuracy {best['test_accuracy']:.2%}"
    return Timing(best["seconds"] / best["steps"], f"{describe_backend(best)}; {summary}", best)


def profile_case(case: Case) -> list[KernelTime]:
    """Profile the first block of steps after a `fit`'s first evaluation. On the CPU, report torch's operators."""
    from lightning.pytorch.callbacks import LambdaCallback
    from torch.profiler import ProfilerActivity, profile

    step_count = case.step_count or _PROFILED_STEP_COUNT
    profiler = profile(activities=[ProfilerActivity.CUDA if case.use_cuda else ProfilerActivity.CPU])
    profiled_blocks = []

    def start_profiler(_trainer: Any, _module: Any, steps: range, *_: Any) -> None:
        if steps.start == step_count:
            profiled_blocks.append(steps)
            profiler.start()

    def stop_profiler(_trainer: Any, _module: Any, _outputs: Any, steps: range, *_: Any) -> None:
        if steps in profiled_blocks:
            profiler.stop()  # synchronises the GPU

    callback = LambdaCallback(on_train_batch_start=start_profiler, on_train_batch_end=stop_profiler)
    _fit(case, {"steps": 2 * step_count}, eval_every=step_count, dashboards=False, callbacks=[callback])
    with tempfile.TemporaryDirectory() as directory:
        profiler.export_chrome_trace(trace_path := f"{directory}/trace.json")
        return summarize_trace(json.loads(Path(trace_path).read_bytes())["traceEvents"], len(profiled_blocks[0]))


def summarize_trace(events: list[dict[str, Any]], step_count: int) -> list[KernelTime]:
    """Total a Chrome trace's events by name and grid, longest first."""
    microseconds = defaultdict(list)
    for event in events:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset", "cpu_op"):
            grid = event.get("args", {}).get("grid")
            microseconds[event["name"][:90] + (f" {grid}" if grid else "")].append(event["dur"])
    kernels = (KernelTime(name, len(d) / step_count, sum(d) / 1e6 / step_count) for name, d in microseconds.items())
    return sorted(kernels, key=lambda kernel: -kernel.seconds_per_step)


def _fit(case: Case, length: Options, **options: Any) -> dict[str, Any]:
    """The progress bar and notices go to the worker's log."""
    engine = "function" if case.implementation == FUNCTION else "fused"
    with tempfile.TemporaryDirectory() as run_directory:
        return mnist_bp.fit(out=run_directory, engine=engine, **case.options, **length, **options).result


@cache
def _build_baseline_run(case: Case) -> Callable[[], Timing]:
    """Return a function that takes and times the next steps of one training run."""
    from benchmarks.workload import Workload

    workload = Workload.from_options(case.options)
    block_size, block_count = _DENSE_BLOCKS if workload.settings.topology.is_perceptron else _CONVOLUTION_BLOCKS
    if case.step_count:
        block_size = min(block_size, case.step_count)
        block_count = case.step_count // block_size
    loop: BaselineLoop
    if case.implementation in (SCAN, VMAP):
        from benchmarks.jax_baseline import UnrolledScan

        loop = UnrolledScan(workload, block_size, VMAP_MODEL_COUNT if case.implementation == VMAP else None)
    else:
        from benchmarks.gpu.graph_baseline import GraphedLoop

        loop = GraphedLoop(workload, block_size, compiled=case.implementation == COMPILED_GRAPH)
    indices, completed_steps = workload.draw_indices(block_size * block_count).astype("int32"), 0

    def run() -> Timing:
        nonlocal completed_steps
        etas, start = workload.get_learning_rates(completed_steps, len(indices)), time.perf_counter()
        cost = loop.train(indices, etas)
        seconds, completed_steps = time.perf_counter() - start, completed_steps + len(indices)
        if not isfinite(cost):
            raise FloatingPointError(f"The cost is {cost} after {completed_steps} steps")
        models = f"{VMAP_MODEL_COUNT} models; " if case.implementation == VMAP else ""
        return Timing(seconds / len(indices), f"{models}cost {cost:.3f} after {completed_steps:,} steps")

    return run
