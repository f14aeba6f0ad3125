"""Time mnist-bp and its baselines in one run. Prints Markdown tables; docs/speed.md explains the method."""

import argparse
import random
import sys
from pathlib import Path

from benchmarks import commands
from benchmarks.suite import Benchmark, BenchmarkSuite
from mnist_bp.support.tables import format_markdown

COMPARISONS = {
    "default": BenchmarkSuite.measure_default,
    "shapes": BenchmarkSuite.measure_corner_shapes,
    "random": BenchmarkSuite.measure_random_shapes,
    "quadrants": BenchmarkSuite.measure_quadrants,
    "small": BenchmarkSuite.measure_small_batches,
    "dense": BenchmarkSuite.measure_fashion_mnist,
    "wide": BenchmarkSuite.measure_wide_layers,
    "classify": BenchmarkSuite.measure_classify,
    "function": BenchmarkSuite.measure_function_engine,
    "trainer": BenchmarkSuite.measure_trainer,
    "recipes": BenchmarkSuite.measure_recipes,
    "stacks": BenchmarkSuite.measure_stacks,
    "random_stacks": BenchmarkSuite.measure_random_stacks,
    "deep_stacks": BenchmarkSuite.measure_deep_stacks,
    "classify_stacks": BenchmarkSuite.measure_classify_stacks,
    "stack_recipes": BenchmarkSuite.measure_stack_recipes,
    "resnet": BenchmarkSuite.measure_resnet,
}
COMMANDS = {
    "startup": commands.measure_startup,
    "together": commands.measure_concurrent_runs,
    "processes": commands.measure_processes,
    "scale": commands.measure_data_scaling,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"all, or some of {', '.join(COMPARISONS | COMMANDS)}")
    parser.add_argument("--seconds", type=float, default=2.5, help="about how long each of our timed runs takes")
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="for the random shapes")
    parser.add_argument("--fashion", default="fashion-mnist", metavar="SOURCE", help="where Fashion-MNIST is")
    parser.add_argument("--chart", type=Path, metavar="PNG", help="also draw the ratios")
    arguments = parser.parse_args()
    parts = arguments.parts or ["default", "random", "startup"]
    if parts == ["all"]:
        parts = [*COMPARISONS, *COMMANDS]
    if unknown := set(parts) - {*COMPARISONS, *COMMANDS}:
        parser.error(f"unknown PART: {', '.join(unknown)}")

    suite = BenchmarkSuite(arguments.seconds, arguments.fashion, arguments.seed)
    results: list[Benchmark] = []
    for benchmark in (benchmark for part in parts if part in COMPARISONS for benchmark in COMPARISONS[part](suite)):
        print(*_format_row(benchmark), file=sys.stderr)  # as progress: the table comes at the end
        results.append(benchmark)
    if results:
        header = ["work", "mnist-bp, µs", "fastest baseline", "its µs", "ratio", "backend"]
        print(format_markdown([header, *map(_format_row, results)]))
    if {"random", "random_stacks", "deep_stacks"} & set(parts):
        print(f"\nThe random shapes are those of --seed {arguments.seed}.")
    for benchmark in results:
        if "plain Lightning" in benchmark.baselines:
            baselines = sorted(benchmark.baselines.items(), key=lambda item: item[1])
            rows = [
                [name, f"{seconds * 1e6:,.0f}", f"{seconds / benchmark.seconds:.1f}"] for name, seconds in baselines
            ]
            print("\n" + format_markdown([[benchmark.label, "µs a step", "times mnist-bp's"], *rows]))
    if measured := [row for part in parts if part in COMMANDS for row in COMMANDS[part]()]:
        print("\n" + format_markdown([["command", "measured"], *measured]))
    if arguments.chart and results:
        _plot_ratios(results, arguments.chart)


def _format_row(benchmark: Benchmark) -> list[str]:
    own_time, baseline_time = (
        f"{seconds * 1e6:,.{int(seconds < 1e-4)}f}"
        for seconds in (benchmark.seconds, benchmark.baselines[benchmark.fastest_baseline])
    )
    return [
        benchmark.label,
        own_time,
        benchmark.fastest_baseline,
        baseline_time,
        f"{benchmark.ratio:.2f}",
        benchmark.backend,
    ]


def _plot_ratios(results: list[Benchmark], path: Path) -> None:
    from mnist_bp.plots import charts

    chart, rows = charts.Chart(8, 1 + 0.3 * len(results), layout="constrained"), range(len(results))
    axes = chart.add_subplot(title="Times as fast as the fastest baseline")
    bars = axes.barh(rows, [benchmark.ratio for benchmark in results], 0.6, color=charts.BLUE)
    axes.bar_label(bars, fmt="%.2f", label_type="center", color="white")
    axes.axvline(1, color=charts.ORANGE, zorder=0)
    axes.set_yticks(rows, [benchmark.label for benchmark in results])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(path)


if __name__ == "__main__":
    main()
