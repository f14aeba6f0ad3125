"""The benchmarks that compare mnist-bp with baselines on the same workload."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import inf
from typing import Any

import numpy as np

from benchmarks.measurements import (
    calibrate_step_count,
    run_in_process,
    time_baseline_classify,
    time_baseline_step,
    time_fit_step,
    time_model_classify,
)
from mnist_bp.config.recipes import Options, create_settings
from mnist_bp.support.notices import notify

#: Lightning and scikit-learn only add overhead to what these do, so they run on the default network alone.
FAST_BASELINES = ("JAX", "PyTorch by hand", "NumPy by hand", "autograd loop")
STACK_BASELINES = ("autograd loop", "torch.compile", "JAX")
#: Options that every baseline supports.
_CHOICES = {
    "hidden": ("relu", "sigmoid", "tanh"),
    "output": ("sigmoid", "softmax"),
    "cost": ("quadratic", "cross-entropy"),
}
_STACKS: list[tuple[tuple[int | str, ...], int]] = [
    (("conv6x5", "pool2", "conv16x5", "pool2", 120), 64),
    (("conv16x5", "pool2", "conv32x3", "pool2", 128), 128),
    (("conv32x3", "pool2", "conv64x3", "pool2", 128), 128),
]
_STRIDED_STACK = ("conv32x3s2p1", "conv64x3s2p1", 64), 128


@dataclass
class Benchmark:
    label: str
    seconds: float
    baselines: dict[str, float]
    backend: str = ""

    @property
    def fastest_baseline(self) -> str:
        return min(self.baselines, key=self.baselines.__getitem__)

    @property
    def ratio(self) -> float:
        return self.baselines[self.fastest_baseline] / self.seconds


@dataclass
class BenchmarkSuite:
    run_seconds: float  # the duration of each mnist-bp run; a baseline's runs are shorter
    fashion: str
    seed: int

    def _compare(
        self, label: str, options: Options, baselines: Sequence[str] = FAST_BASELINES, is_full_run: bool = False
    ) -> Benchmark:
        run = (
            options
            if is_full_run
            else run_in_process("mnist-bp", False, calibrate_step_count, options, self.run_seconds)
        )
        time_own = partial(run_in_process, "mnist-bp", False, time_fit_step, run)
        return _run_rounds(label, time_own, baselines, time_baseline_step, options, self.run_seconds / 8)

    def _compare_shape(self, widths: Sequence[int], batch: int, **choices: Any) -> Benchmark:
        sizes = f"{len(widths)} x {widths[0]}" if len(set(widths)) == 1 else ",".join(map(str, widths))
        label = ", ".join([f"hidden {sizes}", f"batch {batch}", *choices.values()])
        options = {"layers": (784, *widths, 10), "batch_size": batch, "stop_on_collapse": False, **choices}
        return self._compare(label, options)

    def _triple_duration(self) -> "BenchmarkSuite":
        """Return a suite with longer runs, so that their fixed costs stay negligible."""
        return replace(self, run_seconds=3 * self.run_seconds)

    def measure_default(self) -> Iterator[Benchmark]:
        yield self._compare(
            "default run", {}, (*FAST_BASELINES, "torch.compile", "plain Lightning", "scikit-learn"), is_full_run=True
        )

    def measure_corner_shapes(self) -> Iterator[Benchmark]:
        """The extremes of width, depth and batch size."""
        for width, depth, batch in product((16, 256), (1, 6), (32, 256)):
            yield self._compare_shape([width] * depth, batch)
        yield self._compare_shape([100, 100], 100, hidden="sigmoid", cost="cross-entropy")
        yield self._compare_shape([100, 100], 100, hidden="tanh", output="softmax", cost="cross-entropy")
        yield self._compare_shape([256] * 6, 256, hidden="tanh")

    def measure_random_shapes(self) -> Iterator[Benchmark]:
        rng = random.Random(self.seed)
        for _ in range(4):
            hidden = [rng.randint(16, 256) for _ in range(rng.randint(1, 6))]
            yield self._compare_shape(hidden, rng.randint(32, 256), **{k: rng.choice(v) for k, v in _CHOICES.items()})

    def measure_quadrants(self) -> Iterator[Benchmark]:
        yield self._compare("quadrant network", {"recipe": "quadrants"}, is_full_run=True)

    def measure_small_batches(self) -> Iterator[Benchmark]:
        yield from (self._compare_shape([30], batch) for batch in (1, 10))

    def measure_fashion_mnist(self) -> Iterator[Benchmark]:
        yield self._compare("Fashion-MNIST", {"data": self.fashion})

    def measure_wide_layers(self) -> Iterator[Benchmark]:
        for width in (800, 2048):
            options = {"layers": (784, width, width, 10), "batch_size": 128, "eta": 0.1}
            yield (benchmark := self._compare(f"hidden 2 x {width}, batch 128", options))
            bf16_options = run_in_process(
                "mnist-bp", False, calibrate_step_count, options | {"precision": "bf16"}, self.run_seconds
            )
            seconds, backend = run_in_process("mnist-bp", False, time_fit_step, bf16_options)
            yield Benchmark(f"{benchmark.label}, mnist-bp in bf16", seconds, benchmark.baselines, backend)

    def measure_stacks(self) -> Iterator[Benchmark]:
        yield from (self._compare_stack(*stack) for stack in (*_STACKS, _STRIDED_STACK))

    def measure_random_stacks(self) -> Iterator[Benchmark]:
        rng = random.Random(self.seed)
        for _ in range(3):
            first = f"conv{rng.randint(4, 32)}x{rng.randint(3, 5)}{rng.choice(['', 'p1'])}"
            second = f"conv{rng.randint(8, 64)}x{rng.randint(2, 4)}{rng.choice(['', 'p1', 's2'])}"
            pools = [rng.choice(["pool2", "pool2", "avgpool2"]) for _ in range(2)]
            yield self._compare_stack((first, pools[0], second, pools[1], rng.randint(32, 256)), rng.randint(32, 160))

    def measure_deep_stacks(self) -> Iterator[Benchmark]:
        """Random stacks of 3 x 3 convolutions with batch normalisation."""
        rng = random.Random(self.seed)
        for _ in range(3):
            layers, padding = [], rng.choice(["", "p1"])
            for channel_range in ((12, 48), (24, 96)):
                for pool in [[], ["pool2"]][-rng.randint(1, 2) :]:
                    layers += [f"conv{rng.randint(*channel_range)}x3{padding}", *pool, "norm"]
            yield self._compare_stack((*layers, rng.randint(64, 256)), rng.randint(32, 128))

    def _compare_stack(self, layers: Sequence[int | str], batch: int) -> Benchmark:
        label = f"{','.join(map(str, layers))}, batch {batch}"
        return self._compare(label, _get_stack_options(layers, batch), STACK_BASELINES)

    def measure_classify(self) -> Iterator[Benchmark]:
        for dtype in (np.uint8, np.float32):
            yield _compare_classify(dtype.__name__, dtype, {"steps": 2000}, ["JAX", "autograd loop", "scikit-learn"])

    def measure_classify_stacks(self) -> Iterator[Benchmark]:
        for layers, batch in _STACKS:
            options = _get_stack_options(layers, batch) | {"steps": 100}
            yield _compare_classify(",".join(map(str, layers)), np.float32, options, STACK_BASELINES)

    def measure_trainer(self) -> Iterator[Benchmark]:
        benchmark = Benchmark("Classifier in a stock Trainer", inf, {"a usual LightningModule": inf}, "eager")
        for _ in range(3):
            # Each timed run is a whole `Trainer.fit`, which takes as long to start as some tens of steps.
            times = _time_baselines(
                ["Classifier", *benchmark.baselines], time_baseline_step, {}, 5 * self.run_seconds, one_core=False
            )
            benchmark.seconds = min(benchmark.seconds, times.pop("Classifier"))
            benchmark.baselines = {name: min(time, benchmark.baselines[name]) for name, time in times.items()}
        yield benchmark

    def measure_function_engine(self) -> Iterator[Benchmark]:
        yield self._triple_duration()._compare("--engine function", {"engine": "function"}, ["autograd loop"])

    def measure_recipes(self) -> Iterator[Benchmark]:
        for recipe in ("quick", "best"):
            yield self._triple_duration()._compare(f"--recipe {recipe}", {"recipe": recipe}, ["autograd loop"])

    def measure_stack_recipes(self) -> Iterator[Benchmark]:
        yield self._compare("--recipe sprint", {"recipe": "sprint"}, STACK_BASELINES, is_full_run=True)
        yield self._triple_duration()._compare("--recipe conv", {"recipe": "conv"}, STACK_BASELINES)

    def measure_resnet(self) -> Iterator[Benchmark]:
        yield self._triple_duration()._compare("--recipe resnet", {"recipe": "resnet"}, STACK_BASELINES)


def _compare_classify(label: str, dtype: type, options: Options, baselines: Sequence[str]) -> Benchmark:
    def time_own() -> tuple[float, str]:
        return run_in_process("mnist-bp", False, time_model_classify, dtype, options), ""

    return _run_rounds(f"classify 10,000 images, {label}", time_own, baselines, time_baseline_classify, options)


def _run_rounds(
    label: str,
    time_own: Callable[[], tuple[float, str]],
    baselines: Sequence[str],
    time_baseline: Callable[..., float],
    options: Options,
    *args: Any,
) -> Benchmark:
    """Keep each side's best of three rounds. Baselines 30% slower than the fastest skip the later rounds."""
    benchmark, one_core = Benchmark(label, inf, {}), _may_prefer_one_core(options)
    for _ in range(3):
        seconds, benchmark.backend = time_own()
        benchmark.seconds = min(benchmark.seconds, seconds)
        for name, time in _time_baselines(baselines, time_baseline, options, *args, one_core=one_core).items():
            benchmark.baselines[name] = min(time, benchmark.baselines.get(name, inf))
        max_time = 1.3 * benchmark.baselines[benchmark.fastest_baseline]
        baselines = [name for name in baselines if _get_best_time(benchmark.baselines, name) < max_time]
    return benchmark


def _get_stack_options(layers: Sequence[int | str], batch: int) -> Options:
    network = {"layers": (784, *layers, 10), "output": "softmax", "cost": "cross-entropy"}
    return network | {"batch_size": batch, "eta": 0.05, "stop_on_collapse": False}


def _may_prefer_one_core(options: Options) -> bool:
    return create_settings(options).topology.is_perceptron


def _get_best_time(times: dict[str, float], baseline: str) -> float:
    return min((time for name, time in times.items() if name.startswith(baseline)), default=inf)


def _time_baselines(
    baselines: Sequence[str], function: Callable[..., float], *args: Any, one_core: bool = True
) -> dict[str, float]:
    """Time each baseline on all cores and pinned to one, since either can be faster."""
    times = {}
    for name in baselines:
        try:
            times[name] = run_in_process(name, False, function, name, *args)
            if one_core:
                times[f"{name}, one core"] = run_in_process(name, True, function, name, *args)
        except ImportError as error:
            notify(f'{name} is skipped ({error}); pip install ".[benchmark]" installs the baselines')
    return times
