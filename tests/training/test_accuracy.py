"""Whole runs, over several seeds."""

from itertools import product
from statistics import mean

import pytest
from samples import FASHION, needs_fashion

import mnist_bp

pytestmark = pytest.mark.slow


@pytest.fixture
def run_seeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def collect_results(seeds, key="test_accuracy", **options):
        run_results = [mnist_bp.fit(seed=seed, dashboards=False, **options).result for seed in range(seeds)]
        print(options, *run_results, sep="\n")
        return [result[key] for result in run_results] if key else run_results

    return collect_results


def test_the_default_run(run_seeds):
    assert mean(run_seeds(5)) >= 0.981


def test_the_quadrant_network(run_seeds):
    run_results = run_seeds(3, None, recipe="quadrants")
    assert min(result["train_accuracy"] for result in run_results) >= 0.994
    assert min(result["test_accuracy"] for result in run_results) >= 0.955


def test_the_studys_rows_at_default_rates(run_seeds):
    rows = [("sigmoid", "quadratic"), ("sigmoid", "cross-entropy"), ("softmax", "cross-entropy")]
    sigmoid, relu = (
        [
            a
            for output, cost in rows
            for a in run_seeds(3, "final_test_accuracy", hidden=hidden, output=output, cost=cost)
        ]
        for hidden in ("sigmoid", "relu")
    )
    assert min(sigmoid + relu) > 0.965 and mean(relu) >= 0.98


@pytest.mark.parametrize(
    "hidden, output, cost",
    list(product(("relu", "sigmoid", "tanh"), ("sigmoid", "softmax"), ("quadratic", "cross-entropy"))),
)
def test_no_choice_collapses(hidden, output, cost, run_seeds):
    assert min(run_seeds(1, "final_test_accuracy", hidden=hidden, output=output, cost=cost)) > 0.965
    assert min(run_seeds(1, recipe="quadrants", hidden=hidden, output=output, cost=cost)) > 0.5


def test_quick(run_seeds):
    assert min(run_seeds(3, recipe="quick")) >= 0.993


def test_best(run_seeds):
    assert mean(run_seeds(3, recipe="best")) >= 0.9955


def test_without_distortion(run_seeds):
    assert mean(run_seeds(3, recipe="dropout")) >= 0.9875


def test_sprint(run_seeds):
    assert mean(run_seeds(5, recipe="sprint")) >= 0.99


def test_conv(run_seeds):
    assert mean(run_seeds(3, recipe="conv")) >= 0.997


@needs_fashion
def test_fashion_mnist(run_seeds):
    assert min(run_seeds(3, recipe="dropout", data=FASHION)) > 0.9
    assert min(run_seeds(3, recipe="conv", data=FASHION)) > 0.93


@needs_fashion
def test_resnet(run_seeds):
    assert mean(run_seeds(3, recipe="resnet", data=FASHION)) >= 0.945
