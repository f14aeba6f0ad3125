"""Time mnist-bp and the baselines. Each library has its own process, which is idle while another is timed."""

import io
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from functools import cache
from importlib import import_module
from multiprocessing import get_context
from typing import Any, NamedTuple

import numpy as np
import psutil

import mnist_bp
from benchmarks.workload import Workload, get_dataset
from mnist_bp.config.recipes import Options

MAX_CLASSIFY_REPEATS, MIN_STEP_COUNT = 30, 1000


class Baseline(NamedTuple):
    """A module of this package, and the names of its factories for a training and a classifying function."""

    module: str
    train: str
    classify: str = ""


BASELINES = {
    "JAX": Baseline("jax_baseline", "build_training_loop", "build_classifier"),
    "PyTorch by hand": Baseline("manual_baselines", "build_torch_loop"),
    "NumPy by hand": Baseline("manual_baselines", "build_numpy_loop"),
    "autograd loop": Baseline("autograd_baseline", "build_autograd_loop", "build_classifier"),
    "torch.compile": Baseline("autograd_baseline", "build_compiled_loop", "build_compiled_classifier"),
    "plain Lightning": Baseline("lightning_baseline", "build_barebones_loop"),
    "a usual LightningModule": Baseline("lightning_baseline", "build_typical_module_loop"),
    "Classifier": Baseline("lightning_baseline", "build_classifier_module_loop"),
    "scikit-learn": Baseline("sklearn_baseline", "build_partial_fit_loop", "build_classifier"),
}


def run_in_process(name: str, one_core: bool, function: Callable[..., Any], *args: Any) -> Any:
    library = BASELINES[name].module if name in BASELINES else name
    return _get_executor(library, one_core).submit(function, *args).result()


@cache
def _get_executor(_library: str, one_core: bool) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"), _configure_process, (one_core,))


def _configure_process(one_core: bool) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    if one_core:
        from threadpoolctl import threadpool_limits

        os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        threadpool_limits(1)  # NumPy is already loaded
        if hasattr(process := psutil.Process(), "cpu_affinity"):
            process.cpu_affinity(process.cpu_affinity()[-1:])


def get_factory(name: str, kind: str) -> Any:
    """Import the baseline's factory of `kind` "train" or "classify"."""
    return getattr(import_module(f"benchmarks.{BASELINES[name].module}"), getattr(BASELINES[name], kind))


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_baseline_step(name: str, options: Options, seconds: float) -> float:
    """Return the seconds per step of the best of three runs that take about `seconds` in all, after a warm-up."""
    workload = Workload.from_options(options)
    train = get_factory(name, "train")(workload)
    train(warmup_indices := workload.draw_indices(10))
    step_seconds = time_call(lambda: train(warmup_indices)) / len(warmup_indices)
    train(indices := workload.draw_indices(max(10, int(seconds / 3 / step_seconds))))
    return min(time_call(lambda: train(indices)) for _ in range(3)) / len(indices)


def time_baseline_classify(name: str, options: Options) -> float:
    return _time_best_call(get_factory(name, "classify")(Workload.from_options(options), _get_test_images(np.float32)))


def time_fit_step(options: Options) -> tuple[float, str]:
    """Return the seconds per step of a `fit`, including sampling, logging and checkpoints, and its backend."""
    result = run_fit(options).result
    return result["seconds"] / result["steps"], describe_backend(result)


def describe_backend(result: dict[str, Any]) -> str:
    return result["backend"] + (f", {result['kernels_per_step']} kernels" if result["kernels_per_step"] else "")


def calibrate_step_count(options: Options, seconds: float) -> Options:
    """Return `options` for a run of about `seconds` that validates once. This also compiles the kernels."""
    steps = 100
    while (elapsed := steps * time_fit_step(options | {"steps": steps, "eval_every": steps})[0]) < seconds / 3:
        steps *= 6
    steps = int(steps * seconds / elapsed)
    return options | dict.fromkeys(("steps", "eval_every"), max(steps, min(MIN_STEP_COUNT, 2 * steps)))


def time_model_classify(dtype: type, options: Options) -> float:
    model, images = run_fit(options), _get_test_images(dtype)
    return _time_best_call(lambda: model.classify(images))


def _time_best_call(classify: Callable[[], object]) -> float:
    classify()
    times = [time_call(classify) for _ in range(3)]
    times += (time_call(classify) for _ in range(min(MAX_CLASSIFY_REPEATS, int(0.5 / min(times)))))
    return min(times)


def run_fit(options: Options) -> "mnist_bp.Model":
    with tempfile.TemporaryDirectory() as run_directory, redirect_stderr(io.StringIO()):
        return mnist_bp.fit(out=run_directory, **options)


def _get_test_images(dtype: type) -> Any:
    test = get_dataset().test
    assert test
    return test.images if dtype is np.uint8 else np.divide(test.images, 255, dtype=dtype)
