"""The reference for a sweep's run is the same `fit` alone."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from compiler.triton_kit import check_memory_accesses
from PIL import Image
from scipy import stats

from mnist_bp import InputError, RunError, fit, load, sweep
from mnist_bp.cli import main
from mnist_bp.compiler.cpu.program import Program
from mnist_bp.data.readers import sources
from mnist_bp.training.sweeping.grid import expand_grid, format_directory_name
from mnist_bp.training.sweeping.runner import RunRecord
from mnist_bp.training.sweeping.stacked_steps import StackedSteps
from mnist_bp.training.sweeping.summary import Group, SweepSummary

RNG = np.random.default_rng(0)
X = RNG.normal(size=(240, 5)).astype(np.float32)
VALUES = X[:, 0] * X[:, 1] + X[:, 2]
TABLE = {"data": (X, (VALUES > 0).astype(int)), "layers": (5, 8, 2), "steps": 100, "batch_size": 16, "verbose": False}


def run_sweep(grid=None, seeds=None, **options):
    return sweep(grid, seeds, **TABLE | {"workers": 1, "out": "sweep"} | options)


def assert_same_run(actual, expected):
    for pair in zip(actual.network.state_dict().values(), expected.network.state_dict().values(), strict=True):
        assert torch.equal(*pair)
    assert np.array_equal(actual.history.batches, expected.history.batches, equal_nan=True)
    assert actual.result | {"seconds": 0} == expected.result | {"seconds": 0}


def get_checkpoint_times(directory="sweep"):
    return {path: path.stat().st_mtime_ns for path in Path(directory).rglob("run.ckpt")}


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


@pytest.mark.parametrize(
    ("grid", "options"),
    [
        ({"eta": [0.1, 0.5], "l2": [0.3, 1.0]}, {"split_seed": 7}),
        ({"weight_decay": [0.01, 0.2]}, {"optimizer": "adamw", "l1": 0.1, "dropout": 0.2, "sampling": "shuffle"}),
    ],
)
def test_each_run_has_the_bits_of_fit_alone(grid, options, monkeypatch):
    programs, reads = count_calls(monkeypatch, Program, "__init__"), count_calls(monkeypatch, sources, "_read_source")
    frame = run_sweep(grid, [3, 5], **options)
    assert len(reads) == 1 and set(frame["backend"]) == {"llvm"}
    assert len(programs) == (1 if "split_seed" in options else 4)  # otherwise one for each split and batch size
    for row in frame.to_dict("records"):
        alone = fit(out=False, **TABLE, **options, **{name: row[name] for name in (*grid, "seed")})
        assert_same_run(load(row["run"]), alone)
        assert row["val_accuracy"] == alone.result["val_accuracy"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"layers": (64, "conv4x3", "pool2", "norm", 8, "norm", 3), "rotation": 10, "clip_norm": 1, "dashboards": True},
        {"layers": None, "recipe": "quadrants", "class_weight": "balanced"},
        {"layers": (64, 8, 64), "task": "autoencoder", "momentum": 0.9},
        {"layers": (64, 3), "engine": "function"},
    ],
)
def test_the_last_run_of_any_network_has_the_bits_of_fit_alone(options):
    images = np.random.default_rng(0).integers(256, size=(120, 8, 8), dtype=np.uint8)
    options = options | {"data": (images, np.arange(120) % 3), "steps": 20, "split_seed": 0, "stop_on_collapse": False}
    frame = run_sweep({"l2": [0.1, 0.2]}, [1, 2], **options)
    assert_same_run(load(frame["run"][3]), fit(**TABLE | options, l2=0.2, seed=2, out=False))


def test_the_command_reports_a_diverged_run_and_writes_its_files(small_file, capsys):
    options = [
        "--data",
        str(small_file),
        "--layers",
        "784,10",
        "--output",
        "linear",
        "--steps",
        "100",
        "--workers",
        "1",
    ]
    assert main(["sweep", "--grid", "eta=1e6,0.01", "--seeds", "2", "--out", "sweep", *options]) == 0
    frame, output = pd.read_csv("sweep/runs.csv"), capsys.readouterr().out
    assert list(frame.columns[:2]) == ["eta", "seed"] and list(frame["failure"].notna()) == [True, True, False, False]
    assert "Best on validation: eta=0.01" in output and "eta=1000000 failed: " in output and "--eta" in output
    assert f"{100 * frame['test_accuracy'][2:].mean():.2f} ± " in output
    assert np.asarray(Image.open("sweep/curves.png")).std() > 5 and len(list(Path("sweep").rglob("events.*"))) == 4
    alone = fit(data=small_file, layers=(784, 10), output="linear", steps=100, eta=0.01, seed=1, out=False)
    assert_same_run(load(frame["run"][3]), alone)

    before = get_checkpoint_times()
    assert main(["sweep", "--resume", "sweep", "--seeds", "3", "--workers", "1"]) == 0
    assert get_checkpoint_times().items() > before.items() and len(pd.read_csv("sweep/runs.csv")) == 6


def test_the_statistics_match_scipy_and_only_validation_chooses():
    def create_group(eta, validation, test):
        results = ({"val_accuracy": v, "test_accuracy": test, "failure": None} for v in validation)
        return Group({"eta": eta}, [RunRecord(None, result, None, None) for result in results])

    values = [0.90, 0.93, 0.91]
    summary = SweepSummary([create_group(1, [0.95, 0.85, 0.9], 0.99), create_group(2, values, 0.5)])
    low, high = 100 * np.array(stats.ttest_1samp(values, 0).confidence_interval())
    assert summary.best.point == {"eta": 2} and f"91.33 ± 1.53  {low:.2f} to {high:.2f}" in summary.format_table()
    assert SweepSummary([create_group(1, [None], 0.9), create_group(2, [None], 0.8)]).best is None


def test_a_regression_chooses_the_lowest_error_and_can_write_nothing(tmp_path):
    frame = run_sweep({"eta": [1e-6, 0.05]}, data=(X, VALUES), task="regression", layers=(5, 8, 1), out=False)
    assert frame.attrs["best"] == {"eta": 0.05} and frame["val_rmse"][1] < frame["val_rmse"][0]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({"eta": [0.1, -1]}, {}, "`eta` must be"),
        ({"etta": [0.1]}, {}, "try 'eta'"),
        ({"eta": 0.1}, {}, "needs a list"),
        ({"eta": []}, {}, "needs a list"),
        ({"eta": [1, 1.0]}, {}, "2 times"),
        ({"seed": [1, 2]}, {}, "give `seeds`"),
        ({"steps": [1, 2]}, {}, "also given by itself"),
        ({"layers": [(5, 2), (6, 2)]}, {"layers": None}, "so it needs"),
        ({"eta": range(1, 1000), "l2": range(1000)}, {}, "the limit is"),
        ([0.1], {}, "must map options"),
        ({}, {"seeds": 0}, "`seeds` must be"),
        ({}, {"seeds": [1, 1]}, "`seeds` must be"),
        ({}, {"workers": 0}, "`workers` must be"),
        ({}, {"processes": 2}, "in one process"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(grid, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_sweep(grid, **options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("axis", ["eta", "eta=0.1,x", "nesterov=maybe", "layers=784,10/5"])
def test_a_bad_axis_is_one_message(axis, capsys):
    assert main(["sweep", "--grid", axis]) == 2 and capsys.readouterr().err.count("\n") == 1


def test_directory_names_are_distinct_and_portable():
    points = expand_grid({"data": ["../a", "..\\a", "A", "a", "a.", "x" * 300], "layers": [[5, 2]]})
    names = list(map(format_directory_name, points))
    assert len({name.lower() for name in names}) == 6 and names[3] == "data=a_layers=5,2"
    assert all(len(name) < 100 and not {*"/\\"} & {*name} for name in names)


def test_other_settings_data_or_files_are_refused():
    run_sweep()
    before = get_checkpoint_times()
    for options, message in [
        ({"l2": 2}, "was run with `l2="),
        ({"data": (X[::-1], TABLE["data"][1]), "eta": None}, "or choose"),
    ]:
        with pytest.raises(InputError, match=message):
            run_sweep(**options)
    with pytest.raises(InputError, match="does not store its `data`"):
        sweep(resume="sweep")
    with pytest.raises(InputError, match="not empty"):
        run_sweep(out=".")
    assert get_checkpoint_times() == before


def test_an_interrupted_sweep_resumes_with_the_same_bits():
    from lightning.pytorch import Callback

    class Interrupter(Callback):
        def on_train_epoch_end(self, trainer, module):
            if (module.settings.seed, trainer.global_step) == (1, 40):
                signal.raise_signal(signal.SIGINT)

    options = {"eval_every": 20, "momentum": 0.5, "split_seed": 0}
    with pytest.raises(KeyboardInterrupt, match="sweep --resume sweep"):
        run_sweep(seeds=3, callbacks=Interrupter(), **options)
    assert len(load("sweep/seed-1").history) == 60  # it stops after the next block
    frame = run_sweep(seeds=3, **options)
    for seed in (1, 2):
        assert_same_run(load(frame["run"][seed]), fit(out=False, seed=seed, **TABLE, **options))


def create_module():
    return torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.Dropout(0.2), torch.nn.Tanh(), torch.nn.Linear(6, 2))


def test_a_users_module_and_optimizers():
    options = {"model": create_module, "layers": None, "steps": 30}
    optimizers = {"Adam": torch.optim.Adam, "SGD 0.1": lambda parameters: torch.optim.SGD(parameters, 0.1)}
    frame = run_sweep({"optimizer": optimizers}, [1], **options)
    assert list(frame["optimizer"]) == list(optimizers)
    for row in frame.to_dict("records"):
        assert_same_run(
            load(row["run"]), fit(out=False, **TABLE | options, optimizer=optimizers[row["optimizer"]], seed=1)
        )


def test_an_ensemble_averages_members_that_share_a_split():
    model = fit(
        ensemble=3,
        out="ensemble",
        seed=4,
        threads=os.cpu_count(),
        **TABLE | {"test_data": (X[:50] + 0.1, TABLE["data"][1][:50])},
    )
    members = [load(f"ensemble/members/seed-{seed}") for seed in (4, 5, 6)]
    expected = np.mean([member.logits(X) for member in members], axis=0)
    for each in (model, load("ensemble"), load("latest")):
        np.testing.assert_allclose(each.logits(X), expected, atol=1e-5)
    assert {member.settings.split_seed for member in members} == {4} and not np.allclose(members[0].logits(X), expected)
    assert model.result["test_accuracy"] == np.mean(model.logits(X[:50] + 0.1).argmax(1) == (VALUES[:50] > 0))
    assert json.loads(Path("ensemble/result.json").read_text()) == model.result


def test_an_ensemble_resumes_from_the_command_line(small_file, capsys):
    options = ["--data", str(small_file), "--layers", "784,10", "--steps", "50", "--threads", str(os.cpu_count())]
    assert main(["fit", "--ensemble", "2", "--out", "run", *options]) == 0
    expected = load("run").result
    shutil.rmtree("run/members/seed-1")
    Path("run/ensemble.json").unlink()
    assert main(["fit", "--resume", "run"]) == 0 and "Runs to do: 1 of 2" in capsys.readouterr().err
    assert load("run").result | {"seconds": 0} == expected | {"seconds": 0}
    assert main(["sweep", "--resume", "run"]) == main(["fit", "--ensemble", "0"]) == 2


def test_a_notice_about_the_data_is_shown_once(capsys):
    run_sweep(seeds=2, test_data=(X[:9], TABLE["data"][1][:9]), steps=1, engine="function", out=False, verbose=True)
    assert capsys.readouterr().err.count("also in the training data") == 1


def test_an_ensemble_whose_members_all_collapse_is_an_error():
    with pytest.raises(RunError, match="overflowed"):
        fit(ensemble=2, **TABLE, eta=1e9, output="linear", threads=os.cpu_count())


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    pytest.importorskip("triton")
    if request.param == "interpreter":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize(
    "layers", [(5, "norm", 4, "layernorm"), ("conv2x2", "pool2", "norm", "res2x3", "globalavgpool")], ids=str
)
def test_stacked_models_may_have_convolution_and_running_averages(device, layers, monkeypatch):
    data = np.random.default_rng(0).integers(256, size=(40, 7, 7), dtype=np.uint8), np.arange(40) % 3
    options = {"data": data, "layers": (49, *layers, 3), "steps": 2, "batch_size": 4, "eta": 0.05, "split_seed": 0}
    options |= {"flip": True, "erase": 0.5, "stop_on_collapse": False, "verbose": False}
    stacks = count_calls(monkeypatch, StackedSteps, "__init__")
    with check_memory_accesses() if device == "interpreter" else nullcontext():
        frame = run_sweep(seeds=3, gpus=1, **options)
    assert [len(members) for _, members in stacks] == [3] and "eager" not in set(frame["backend"])
    for row in frame.itertuples():
        actual, expected = load(row.run), fit(out=False, seed=row.seed, **options)
        torch.testing.assert_close(actual.network.state_dict(), expected.network.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"optimizer": "adamw", "dropout": 0.2, "sampling": "shuffle"}])
def test_stacked_models_share_each_launch(device, options, monkeypatch):
    options = TABLE | options | {"steps": 4, "eval_every": 2, "split_seed": 0, "batch_size": 80, "output": "linear"}
    stacks = count_calls(monkeypatch, StackedSteps, "__init__")
    with check_memory_accesses() if device == "interpreter" else nullcontext():
        frame = run_sweep({"eta": [0.01, 1e20], "l2": [0.5, 9.0]}, 2, gpus=1, **options)
    assert [len(members) for _, members in stacks] == [8]
    assert list(frame["failure"].notna()) == [False] * 4 + [True] * 4
    for row in frame[:4].itertuples():
        actual, expected = load(row.run), fit(out=False, eta=row.eta, l2=row.l2, seed=row.seed, **options)
        torch.testing.assert_close(actual.network.state_dict(), expected.network.state_dict(), atol=1e-4, rtol=1e-4)
        np.testing.assert_allclose(actual.history.batches, expected.history.batches, atol=1e-4)
    if device == "interpreter":
        alone = fit(out=False, eta=0.01, l2=0.5, gpus=1, **options).result
        assert set(frame["backend"]) == {alone["backend"]} == {"triton"}
        assert frame["kernels_per_step"].max() <= alone["kernels_per_step"]


SCRIPT = """
import os, torch, mnist_bp
from lightning.pytorch import Callback
from mnist_bp.core.activations import HIDDEN_ACTIVATIONS, Tanh
class Own(Tanh): pass
class Recorder(Callback):
    def on_fit_start(self, *_):
        open(f"pid-{os.getpid()}", "w").close()
        deadline = __import__("time").time() + 300
        while sum(name.startswith("pid-") for name in os.listdir()) < 2:  # until both processes have a run
            assert __import__("time").time() < deadline
            __import__("time").sleep(0.1)
HIDDEN_ACTIVATIONS["own"] = Own()
options = dict(hidden="own", steps=200, layers=(784, 20, 10))
for row in mnist_bp.sweep(seeds=2, workers=2, callbacks=Recorder(), **options).itertuples():
    alone = mnist_bp.fit(seed=row.seed, out=False, **options)
    assert all(map(torch.equal, alone.network.parameters(), mnist_bp.load(row.run).network.parameters()))
"""


@pytest.mark.slow
def test_workers_need_no_main_guard_and_get_a_scripts_classes():
    Path("script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], check=True, timeout=600)


@pytest.mark.slow
def test_torchrun_shares_the_runs():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [*launcher, "-m", "mnist_bp", "sweep", "--seeds", "3", "--steps", "100", "--layers", "784,10"]
    output = subprocess.run(command, check=True, timeout=600, capture_output=True, encoding="utf-8")
    assert output.stdout.count("Saved in") == 1 and "Runs to do: 2 of 2" in output.stderr
    frame = pd.read_csv("lightning_logs/version_0/runs.csv")
    assert list(frame["seed"]) == [0, 1, 2]
    assert_same_run(load(frame["run"][1]), fit(out=False, steps=100, layers=(784, 10), seed=1))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (9, -9)])
def test_a_signal_saves_the_runs_and_leaves_no_worker(number, status):
    options = ["--seeds", "2", "--workers", "2", "--steps", "5000000", "--eval-every", "500", "--layers", "784,10"]
    command = [sys.executable, "-m", "mnist_bp", "sweep", "--out", "sweep", *options]
    process = psutil.Popen(command, stderr=subprocess.PIPE, encoding="utf-8", start_new_session=True)
    try:
        deadline = time.monotonic() + 300
        while len(before := get_checkpoint_times()) < 2:
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        children = process.children()
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)  # Ctrl-C reaches them all
        errors = process.communicate(timeout=30)[1]
    finally:
        process.poll() is None and process.kill()
    assert process.returncode == status and "Traceback" not in errors and "leaked" not in errors
    assert children and all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, 15)[1])
    saved_count = sum(time > before[path] for path, time in get_checkpoint_times().items())
    assert saved_count >= 1 if status < 0 else saved_count == 2 and "--resume sweep" in errors
