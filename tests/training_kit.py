"""Engines on made-up data, and the same training written with torch.nn and torch.optim."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import torch

from mnist_bp.checking import reference
from mnist_bp.config.settings import Settings
from mnist_bp.data.dataset import Dataset, Samples
from mnist_bp.data.transform import InputTransform
from mnist_bp.nn.costs import encode_targets
from mnist_bp.runs.checkpoint import Checkpoint
from mnist_bp.runs.directories import CHECKPOINT
from mnist_bp.training.augmentation import AugmentationState
from mnist_bp.training.blocks import BlockTrainingModule
from mnist_bp.training.engines import FunctionEngine, FusedEngine
from mnist_bp.training.steps import StepRunner

COMMAND = [sys.executable, "-m", "mnist_bp"]
EVERYTHING = {
    "optimizer": "adamw",
    "eta": 0.003,
    "schedule": "cosine",
    "warmup": 0.1,
    "weight_decay": 0.1,
    "dropout": 0.2,
    "input_dropout": 0.1,
    "label_smoothing": 0.1,
    "rotation": 10,
    "elastic": 20,
    "flip": True,
    "erase": 0.3,
    "calm": 0.3,
    "sampling": "shuffle",
}


def format_flags(options):
    texts = {name: ",".join(map(str, v)) if isinstance(v, tuple) else str(v) for name, v in options.items()}
    words = (word for name, text in texts.items() for word in ("--" + name.replace("_", "-"), text))
    return [word for word in words if word != "True"]


def run_command(*arguments, **how):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, encoding="utf-8", timeout=300, **how)


def sort_tensors(weights):
    """A state dict's weight matrices, and then its other tensors."""
    return [weights[name] for name in sorted(weights, key=lambda name: not name.endswith(".weight"))]


def load_run_state(run):
    """A run's checkpoint, with its tensors in lists. `last` ends with the optimiser's state."""
    checkpoint = Checkpoint.load(run / CHECKPOINT)
    state = checkpoint.run
    return SimpleNamespace(
        settings=checkpoint.settings,
        classes=checkpoint.classes,
        step=state.step,
        seconds=state.seconds,
        last=sort_tensors(state.last) + [tensor for own in state.optimizer.values() for tensor in own.values()],
        best=sort_tensors(state.best.weights),
        history=torch.from_numpy(state.history.batches),
        validations=state.history.validations,
    )


def create_random_dataset(density=0.2, samples=53, size=(7, 9), classes=5, channels=1):
    random = np.random.default_rng(0)
    shape = samples, size[0] * size[1] * channels
    images = (random.integers(1, 256, shape) * (random.random(shape) < density)).astype(np.uint8)
    train = Samples(images, random.integers(classes, size=samples, dtype=np.int32))
    return Dataset(train, None, None, tuple(map(str, range(classes))), InputTransform(*size, channels=channels), "")


def create_step_runner(settings, dataset, device="cpu"):
    module = BlockTrainingModule(settings, dataset).to(device)
    module.log_buffer.is_enabled = False
    return StepRunner(module.classifier, module.configure_optimizers(), dataset.train)


def create_default_step_runner(dataset=None, device="cpu", **options):
    defaults = {"layers": (63, 17, 33, 5), "batch_size": 13, "steps": 12, "eta": 0.2, "l2": 0.5, "seed": 1}
    return create_step_runner(Settings(**defaults | options), dataset or create_random_dataset(), device)


def create_engine(kind, steps, threads=2):
    return FusedEngine(steps, threads) if kind == "fused" else FunctionEngine(steps)


def run(engine, steps=None):
    steps = steps or range(engine.steps.module.total_steps)
    return torch.cat([engine.run(inputs) for inputs in engine.steps.generate_inputs(steps)])


def get_weights(engine):
    return [tensor.detach().to("cpu", copy=True) for tensor in sort_tensors(engine.steps.module.network.state_dict())]


def train_with_engine(kind, dataset=None, threads=2, compiles=True, **options):
    """The weights and biases, and each step's cost and accuracy."""
    engine = create_engine(kind, create_default_step_runner(dataset, **options), threads)
    history = run(engine)
    if kind == "fused":  # or its fallback would pass every test in its place
        assert [program is not None for program in engine._programs.values()] == [compiles] * len(engine._programs)
    return get_weights(engine), history


def train_with_torch(dataset=None, **options):
    """The same from built-in layers, losses, autograd and optimisers, given the same rows, inputs and masks."""
    steps = create_default_step_runner(dataset, **options)
    settings, network, samples = steps.settings, steps.module.network, len(steps.images)
    topology, weights, biases = settings.topology, list(network.weights), list(network.biases)
    groups = [{"params": weights, "weight_decay": settings.weight_decay}, {"params": biases, "weight_decay": 0}]
    if settings.optimizer == "adamw":
        optimiser = torch.optim.AdamW(groups)
    else:
        optimiser = torch.optim.SGD(groups, momentum=settings.momentum, nesterov=settings.nesterov)
    history = []
    for number in range(steps.module.total_steps):
        (inputs,) = steps.generate_inputs(range(number, number + 1))
        images, labels = steps.get_batch(inputs.rows[0])
        x, masks = steps.module.augmentation(images, AugmentationState(inputs.key[0], inputs.strength[0]))
        x = (x / 255 if x.dtype == torch.uint8 else x)[:, list(settings.pixels) or slice(None)]
        fs = reference.get_activations(topology)
        fs[: len(masks)] = [lambda z, f=f, m=m: f(z) * m for f, m in zip(fs, masks, strict=False)]
        z = reference.forward(topology, weights, biases, x, fs)[1][-1]
        if (settings.output, settings.cost) == ("softmax", "cross-entropy"):
            cost = torch.nn.functional.cross_entropy(z, labels.long(), label_smoothing=settings.label_smoothing)
        else:
            cost = reference.compute_cost(topology, z, encode_targets(z, labels, settings.label_smoothing))
        penalty = sum(settings.l2 / 2 * w.square().sum() + settings.l1 * w.abs().sum() for w in weights) / samples
        for group in optimiser.param_groups:
            group["lr"] = float(inputs.eta)
        optimiser.zero_grad()
        (cost + penalty).backward()
        optimiser.step()
        untied = (z == z.amax(1, keepdim=True)).sum(1) == 1
        history.append([cost.item(), ((z.argmax(1) == labels) & untied).float().mean().item()])
    return [tensor.detach() for tensor in weights + biases], torch.tensor(history)


def assert_same_training(actual, expected, tolerance=5e-6):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=tolerance)
