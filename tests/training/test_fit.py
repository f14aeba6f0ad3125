"""`fit` as users call it."""

import json
import multiprocessing
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback
from samples import ROOT
from sklearn.metrics import balanced_accuracy_score
from training_kit import load_run_state, run_command, sort_tensors

import mnist_bp
from mnist_bp.cli import main
from mnist_bp.config.recipes import RECIPES, create_settings
from mnist_bp.training.defaults import resolve_defaults


@pytest.fixture
def fit(small_file):
    return lambda **options: mnist_bp.fit(**{"data": small_file, "steps": 300, "dashboards": False} | options)


def test_the_main_command(mnist, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = [sys.executable, ROOT / "scripts" / "fit.py", "--gpus", "1", "--steps", "2000"]
    done = subprocess.run(script, capture_output=True, encoding="utf-8", check=True)
    notices = [
        line for line in done.stderr.splitlines() if line.strip() and "%|" not in line and "Compiling" not in line
    ]
    assert notices == [
        mnist.description,
        "No CUDA device was found, so this run trains on the CPU.",
        "2,000 steps, batch size 100: SGD, η = 1, constant schedule, L2 λ = 5",
    ]
    assert all(word in done.stderr for word in ("step 2,000/2,000", "cost", "accuracy", "left"))

    run = Path("lightning_logs", "version_0")
    result, model = json.loads((run / "result.json").read_text()), mnist_bp.load("latest")
    assert f"{result['test_accuracy']:.2%} test" in done.stdout and str(run) in done.stdout
    assert result["steps"] == 2000 and result["test_accuracy"] > 0.95
    for key, samples in (("train", mnist.train), ("val", mnist.validation), ("test", mnist.test)):
        is_correct = model.network(torch.from_numpy(samples.images) / 255).argmax(1).numpy() == samples.labels
        assert result[f"{key}_accuracy"] == pytest.approx(is_correct.mean(), abs=2e-4)
    settings = yaml.safe_load((run / "hparams.yaml").read_text())
    assert (settings["eta"], settings["l2"], settings["schedule"]) == (1, 5, "constant")
    assert list(run.glob("events.out.tfevents*"))


@pytest.mark.parametrize("name", ["fit", "check", "reproduce", "evaluate", "predict", "export", "draw"])
def test_help_imports_nothing_heavy(name, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = run_command(name, "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "mnist_bp.cli" in imported
    assert not imported & {"torch", "numpy", "lightning"}


def test_help_names_every_recipe():
    assert f"--recipe {'|'.join(RECIPES)}\n" in run_command("fit", "--help").stdout


@pytest.mark.parametrize(
    "options, named",
    [
        ("--eta -1", "--eta"),
        ("--eta nan", "--eta"),
        ("--eta fast", "--eta"),
        ("--hidden mish", "--hidden"),
        ("--layers 784", "--layers"),
        ("--layers 784,x,10", "--layers"),
        ("--layers 784,0,10", "--layers"),
        ("--layers 100,10", "needs --layers 784,10"),
        ("--layers 784,1000000,1000000,10", "GB of memory"),
        ("--layers 784,30,norm,10 --batch-size 1", "--batch-size 2"),
        ("--layers 784,30,norm,10 --batch-size 3 --processes 2", "--batch-size 4"),
        ("--batch-size 0", "--batch-size"),
        ("--steps 5 --epochs 5", "--epochs"),
        ("--epochs 99999999999", "--epochs"),
        ("--recipe fancy", "--recipe"),
        ("--nesterov", "--nesterov needs a --momentum"),
        ("--engine fused --processes 2", "several need --engine function"),
        ("--external 5,5,5", "--external"),
        ("--dropout 1", "--dropout"),
        ("--sped 3", "--sped"),
        ("--resume nowhere", "nowhere"),
        ("--resume latest", "no run"),
    ],
)
def test_a_bad_option_gets_one_line_and_no_directory(options, named, small_file, capsys):
    assert main(["fit", "--data", str(small_file), *options.split()]) == 2
    output = capsys.readouterr()
    (line,) = [line for line in output.err.splitlines() if not line.startswith(str(small_file))]
    assert named in line and not output.out and not list(Path().iterdir())


def test_a_bad_keyword_is_named():
    with pytest.raises(mnist_bp.InputError, match="'batchsize'; try 'batch_size'"):
        mnist_bp.fit(batchsize=10)
    with pytest.raises(mnist_bp.InputError, match="`layers`"):
        mnist_bp.fit(layers=784, recipe="quadrants")


def test_the_seed_decides_the_weights_and_threads_do_not(fit):
    threads = torch.get_num_threads()
    first, again, other = (load_run_state(fit(**options).run).last for options in ({}, {"threads": 1}, {"seed": 1}))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not torch.equal(first[0], other[0])
    assert torch.get_num_threads() == threads


def test_the_engines_agree_through_fit(fit):
    options = {"steps": 40, "hidden": "tanh", "sampling": "shuffle", "batch_size": 96}
    fused, function = (load_run_state(fit(engine=engine, **options).run) for engine in ("fused", "function"))
    torch.testing.assert_close((fused.last, fused.history), (function.last, function.history), rtol=1e-4, atol=1e-5)


def test_validation_chooses_the_model(fit):
    options = {"eta": 1.5, "eval_every": 20, "steps": 400}
    model = fit(**options)
    step, _, accuracy = max(reversed(load_run_state(model.run).validations), key=lambda validation: validation[2])
    assert (model.result["kept_step"], model.result["val_accuracy"]) == (step, accuracy)
    stopped_there = load_run_state(fit(**options | {"steps": step}).run).last
    torch.testing.assert_close(sort_tensors(model.network.state_dict()), stopped_there, rtol=0, atol=0)


def test_without_validation_the_last_weights_are_kept(fit):
    result = fit(validation=0).result
    assert result["val_accuracy"] is None and result["kept_step"] == 300
    assert result["test_accuracy"] == result["final_test_accuracy"]


def test_options_override_the_recipe_and_the_rate_follows_the_choice(mnist):
    def resolve_rate(**options):
        settings = resolve_defaults(create_settings(options), options, mnist)
        return settings.eta, settings.schedule

    assert resolve_rate() == resolve_rate(layers=(784, 80, 80, 10)) == (1, "constant")
    assert resolve_rate(cost="cross-entropy") == (0.3, "linear")
    assert resolve_rate(cost="cross-entropy", eta=1) == resolve_rate(recipe="quick", eta=1) == (1, "constant")
    letters = replace(mnist, classes=tuple("abcdefghijk"))
    assert resolve_defaults(create_settings({}), {}, letters).topology == mnist_bp.Topology(
        (784, 100, 100, 11), output="softmax", cost="cross-entropy"
    )
    assert resolve_rate(eta=2, schedule="cosine") == (2, "cosine")
    assert resolve_rate(optimizer="adamw") == resolve_rate(recipe="best", optimizer="adamw") == (0.001, "linear")


def test_the_quadrant_network_trains_on_a_matlab_file(mnist):
    def to_matlab_layout(samples, count):
        images = samples.images[:count].reshape(-1, 28, 28).transpose(1, 2, 0) / 255
        return images, np.eye(10)[samples.labels[:count]].T

    names = ("trainData", "trainLabels", "testData", "testLabels")
    scipy.io.savemat(
        "to_matlab_layout.mat",
        dict(zip(names, (*to_matlab_layout(mnist.train, 2000), *to_matlab_layout(mnist.test, 500)), strict=True)),
    )
    for engine in ("fused", "function"):
        model = mnist_bp.fit(
            recipe="quadrants", data="to_matlab_layout.mat", epochs=30, engine=engine, dashboards=False
        )
        assert model.result["test_accuracy"] > 0.8 and model.result["val_accuracy"] is None
    image = np.arange(784).reshape(28, 28)
    quadrants = image[:14, :14], image[14:, :14], image[14:, 14:], image[:14, 14:]
    assert list(model.settings.pixels) == [pixel for quadrant in quadrants for pixel in quadrant.flatten("F")]


@pytest.mark.parametrize("kind", ["few", "light paper", "other size"])
def test_defaults_suit_a_small_file(kind, mnist):
    chosen = mnist.train.labels < 3 if kind == "other size" else slice(None)
    images, labels = mnist.train.images.reshape(-1, 28, 28)[chosen][:700], mnist.train.labels[chosen][:700]
    images = {"few": images, "light paper": 255 - images, "other size": images[:, ::2, 2:26:2]}[kind]
    np.savez("own.npz", x_train=images[:200], y_train=labels[:200], x_test=images[200:], y_test=labels[200:])
    model = mnist_bp.fit(data="own.npz", dashboards=False)
    assert model.settings.layers == (images[0].size, 100, 100, len(set(labels)))
    assert model.result["train_accuracy"] > 0.95 and model.result["test_accuracy"] > 0.68


def test_a_model_takes_images_in_any_usual_form(fit, mnist):
    model, images = fit(), mnist.test.images[:600]
    expected = model.network(torch.from_numpy(images) / 255).detach().numpy()
    forms = images, images / 255, images.astype(int), images.reshape(-1, 28, 28), torch.tensor(images)[:, None] / 255
    for form in forms:
        np.testing.assert_allclose(model.logits(form), expected, atol=1e-4)
    assert model.classify(images[0].reshape(28, 28)).tolist() == [expected[0].argmax()]
    with pytest.raises(mnist_bp.InputError, match="28 x 28"):
        model.classify(np.zeros((3, 100)))


def test_arrays_are_trained_on_and_resumed(mnist):
    data, test = ((samples.images[:500], samples.labels[:500]) for samples in (mnist.train, mnist.test))
    model = mnist_bp.fit(data=data, test_data=test, steps=300, dashboards=False)
    assert (model.classify(test[0]) == test[1]).mean() == model.result["test_accuracy"] > 0.7
    with pytest.raises(mnist_bp.InputError, match="in memory"):
        mnist_bp.fit(resume=model.run, steps=310)
    assert mnist_bp.fit(resume=model.run, data=data, test_data=test, steps=310).result["steps"] == 310


def test_a_model_has_its_history(fit):
    history = fit(eval_every=100).history
    assert history.val_steps.tolist() == [100, 200, 300] and len(history.cost) == len(history.accuracy) == 300
    assert history.cost[:20].mean() > 2 * history.cost[-20:].mean()
    table = history.table()
    assert table["val_accuracy"][199] == history.val_accuracy[1] and np.isnan(table["val_accuracy"][198])


def classify_with_model(model, images):
    return (mnist_bp.load(model) if isinstance(model, Path) else model).classify(images)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="forks")
@pytest.mark.parametrize("count", [400, 2000])  # by torch, and compiled
def test_a_forked_pool_classifies(fit, mnist, count):
    model, images = fit(), mnist.test.images[:count]
    expected = model.classify(images)
    torch.ones(1000, 1000).exp() @ torch.ones(1000, 1000)  # torch's threads are now running
    with multiprocessing.get_context("fork").Pool(2) as pool:
        answers = pool.starmap_async(classify_with_model, [(model, images), (model.run, images)]).get(timeout=120)
    np.testing.assert_array_equal(answers, [expected] * 2)


@pytest.mark.parametrize(
    "options",
    [
        {"layers": (784, "conv8x5", "pool2", 32, 10)},
        {"layers": (784, "conv8x5", "norm", 10), "optimizer": "sgd"},
        {"output": "linear"},
        {"hidden": "gelu"},
    ],
    ids=str,
)
def test_default_rates_suit_the_further_layers_and_activations(fit, options):
    assert fit(**options).result["test_accuracy"] > 0.8


def test_convolution_follows_the_images_shape_and_refuses_plain_rows(mnist):
    x, y = mnist.train.images[:300].reshape(-1, 28, 28)[:, 2:26, 4:24], mnist.train.labels[:300]
    model = mnist_bp.fit(data=(x, y), recipe="sprint", steps=100)
    assert model.settings.image == (24, 20, 1) and (model.classify(x) == y).mean() > 0.95
    with pytest.raises(mnist_bp.InputError, match=r"conv32x3.* 3 x 3 .* is 1 x 1 with 24"):
        mnist_bp.fit(data=(x[:, :8, :8], y), recipe="sprint")
    with pytest.raises(mnist_bp.InputError, match="plain rows"):
        mnist_bp.fit(data=(x[:, 12], y), recipe="sprint")


def test_the_resolved_hyperparameters_are_printed(fit, capsys):
    settings = fit(steps=5, hidden="tanh", dropout=0.1).settings
    assert (settings.l2, settings.schedule) != (5, "constant")
    expected = f"SGD, η = {settings.eta:g}, linear schedule after 3% warm-up, L2 λ = {settings.l2:g}, dropout 0.1"
    assert f"5 steps, batch size 100: {expected}" in capsys.readouterr().err.splitlines()


@pytest.mark.parametrize(
    "options, expected",
    [
        ("--l2 5", "--l2 5 is the default here, so the run is the same without it; --l2 0 turns it off."),
        ("--layers 784,10 --dropout 0.5", "--dropout has no effect without a hidden dense layer."),
        ("--l2 0", None),
    ],
)
def test_an_option_without_effect_is_reported(options, expected, capsys):
    assert main(["fit", "--steps", "1", "--engine", "function", "--no-dashboards", *options.split()]) == 0
    messages = [line for line in capsys.readouterr().err.splitlines() if line.startswith("--")]
    assert messages == ([expected] if expected else [])


def create_imbalanced_data(seed=0):
    """Return 2% of class "rare", which overlaps "common" so much that the most accurate rule never predicts it."""
    generator = np.random.default_rng(seed)
    inputs = generator.normal(size=(10_000, 2))
    return inputs, np.where((inputs[:, 0] > 0.5) & (generator.random(10_000) < 0.065), "rare", "common")


@pytest.mark.parametrize("engine, validation", [("fused", 2000), ("function", 0)])
def test_an_unpredicted_class_is_reported_and_class_weights_recover_it(fit, engine, validation, capsys):
    inputs, labels = create_imbalanced_data(1)
    options = {"data": create_imbalanced_data(), "test_data": (inputs, labels), "layers": (2, 8, 2), "steps": 1000}
    options |= {"validation": validation}
    assert fit(**options | {"steps": None}).result["unpredicted_classes"] == ["rare"]
    message = capsys.readouterr().err
    assert "never predicts class 'rare'" in message and "`class_weight='balanced'`" in message
    model = fit(**options, class_weight="balanced", engine=engine)
    assert "never predicts" not in capsys.readouterr().err
    expected = balanced_accuracy_score(labels, model.classify(inputs))
    assert model.result["test_balanced_accuracy"] == pytest.approx(expected) and expected > 0.8


def test_balanced_accuracy_chooses_the_model_under_class_weights(fit):
    scores = {}

    def record_score(trainer, module):
        samples = module.dataset.validation
        predictions = module.network(torch.from_numpy(samples.images)).argmax(1)
        scores[trainer.global_step] = balanced_accuracy_score(samples.labels, predictions)

    options = {"layers": (2, 8, 2), "class_weight": "balanced", "eval_every": 10}
    model = fit(data=create_imbalanced_data(), callbacks=LambdaCallback(on_validation_end=record_score), **options)
    assert model.result["kept_step"] == max(reversed(scores), key=scores.get)
    assert model.result["val_accuracy"] < model.history.val_accuracy.max()


@pytest.mark.parametrize("engine", ["fused", "function"])
def test_a_last_batch_of_one_sample_uses_the_running_statistics(fit, engine):
    options = {"layers": (784, 30, "norm", 10), "train_size": 201, "validation": 0, "sampling": "shuffle", "eta": 0.1}
    first, second, third = (fit(**options, engine=engine, steps=steps).network for steps in (1, 2, 3))
    torch.testing.assert_close(list(third.buffers()), list(second.buffers()), rtol=0, atol=0)
    assert not torch.equal(next(second.buffers()), next(first.buffers()))
    full_update, single_update = second.weights[0] - first.weights[0], third.weights[0] - second.weights[0]
    assert 0 < single_update.norm() < full_update.norm() / 3


def test_a_resumed_run_gets_the_kernel_choices_of_its_checkpoint(small_file):
    choices, resumed_choices = {"program": {"is_fused": True, "tiles": [[16, 32]]}}, []
    choose = LambdaCallback(on_train_start=lambda _, module: module.engine.kernel_choices.update(choices))
    mnist_bp.fit(data=small_file, steps=5, out="run", callbacks=choose, dashboards=False)
    observe = LambdaCallback(on_train_start=lambda _, module: resumed_choices.append(module.engine.kernel_choices))
    mnist_bp.fit(resume="run", steps=10, callbacks=observe)
    assert resumed_choices == [choices]
