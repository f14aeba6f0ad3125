"""Resolving the options that were not given, from the data and from those that were."""

from dataclasses import replace
from math import ceil, sqrt

import numpy as np

from mnist_bp.config.recipes import GENERAL_IMAGE_RECIPES, RECIPES, Options, compute_quadrant_inputs, normalise_options
from mnist_bp.config.settings import MAX_STEPS, Settings
from mnist_bp.core.stack import get_layer_kind
from mnist_bp.data.dataset import Dataset, Samples
from mnist_bp.data.pixels import subsample_rows
from mnist_bp.data.tabular_scaler import find_compressed_columns
from mnist_bp.errors import InputError

# The recipes were tuned on MNIST's training set. Its mean ‖x‖², which limits the learning rate, is under 100.
MNIST_SAMPLE_COUNT, _MNIST_CLASS_COUNT, _MNIST_SIDE, _MNIST_SQUARED_NORM = 50_000, 10, 28, 100.0
_LARGE_SET_SIZE, _MIN_STEPS, _STACK_STEPS = 10_000, 3000, 5000
# A small table needs more decay, or the initial weights bias its predictions. λ, and the maximum of λ/n:
_TABLE_L2, _MAX_DECAY = 0.3, 0.003
_CONTINUOUS_ETA, _PRIOR_PRECISION, _NOISE_SAMPLE_COUNT = 0.003, 20.0, 1000
_MAX_CODE_SIZE, _MAX_TRUTH_TABLE_SIZE = 32, 16
_TRAINING_SAMPLES_PER_VALIDATION_SAMPLE, _MIN_VALIDATION_COUNT = 5, 5
_DISTORTIONS = ("rotation", "zoom", "shear", "shift", "elastic")


def resolve_defaults(
    settings: Settings, options: Options, dataset: Dataset, sample_count: int | None = None
) -> Settings:
    """Return `settings` with a default for each setting that is not in `options`.

    `sample_count` is the size of the training set, where `dataset` holds only a part of it.
    """
    options, sample_count = normalise_options(options), sample_count or len(dataset.train)
    is_stack = not _is_perceptron(settings) and "recipe" not in options
    has_continuous_targets = not dataset.classes and "recipe" not in options
    settings = resolve_output_layer(settings, options, dataset.output_size)
    settings = settings if dataset.classes else _resolve_output_range(settings, options, dataset)
    # A stack's gradients differ too much in size for one rate, and SGD diverges easily behind a linear output.
    if (is_stack or has_continuous_targets) and not options.keys() & _get_sgd_option_names(settings):
        settings = replace(settings, optimizer="adamw")
    defaults = _resolve_shape(settings, options, dataset) | _resolve_distortion(settings, options, dataset)
    defaults |= _resolve_learning_rate(_apply_defaults(settings, defaults, options), dataset, sample_count)
    if sample_count < MNIST_SAMPLE_COUNT:
        defaults["l2"] = settings.l2 * sample_count / MNIST_SAMPLE_COUNT  # the same decay per step, ηλ/n
        is_table = not dataset.transform.takes_pixels
        if (
            settings.l2 and is_table and not len(find_compressed_columns(dataset.train.images))
        ):  # those need large weights
            defaults["l2"] = max(defaults["l2"], min(_TABLE_L2, _MAX_DECAY * sample_count))
        if settings.layers[-1] == 1 and sample_count <= _MAX_TRUTH_TABLE_SIZE:  # XOR needs large weights
            defaults["l2"] = 0.0
        if settings.steps:
            defaults["steps"] = max(sample_count, 3 * _MIN_STEPS)
        elif settings.epochs:
            defaults["epochs"] = max(settings.epochs, ceil(_MIN_STEPS / ceil(sample_count / settings.batch_size)))
    if is_stack and settings.steps:
        defaults["steps"] = _STACK_STEPS
    if has_continuous_targets:
        defaults |= _resolve_continuous_defaults(settings, dataset)
    if "eta" in options or settings.custom_optimizer:
        defaults = {name: value for name, value in defaults.items() if name not in ("schedule", "warmup")}
    settings = _apply_defaults(settings, defaults, options)
    settings.check_output_layer()
    if (steps := settings.count_steps(sample_count)) > MAX_STEPS:
        raise InputError(f"`epochs={settings.epochs}` makes {steps:,} steps, and a run takes at most {MAX_STEPS:,}")
    return replace(settings, eval_every=settings.eval_every or _resolve_validation_interval(settings, dataset, steps))


def _resolve_validation_interval(settings: Settings, dataset: Dataset, step_count: int) -> int:
    interval = max(100, step_count // 50)
    if not (dataset.validation and (settings.module_class or settings.task == "autoencoder")):
        return interval
    # These validations run in torch's eager kernels, and would take longer than the compiled steps between them.
    affordable = ceil(_TRAINING_SAMPLES_PER_VALIDATION_SAMPLE * len(dataset.validation) / settings.batch_size)
    return max(interval, min(affordable, step_count // _MIN_VALIDATION_COUNT))


def resolve_output_layer(settings: Settings, options: Options, class_count: int) -> Settings:
    """Default to softmax with cross-entropy where sigmoid outputs would saturate: with many classes or many inputs.

    A user's module or loss is taken to work with logits. A single output is a sigmoid.
    """
    if settings.task != "classification":
        return settings
    suits_sigmoid = _is_perceptron(settings) and class_count <= _MNIST_CLASS_COUNT and not settings.custom_loss
    if not (options.keys() & {"recipe", "output", "cost"} or suits_sigmoid):
        settings = replace(settings, output="softmax", cost="cross-entropy")
    if settings.layers[-1] == 1 and settings.output == "softmax" and "output" not in options:
        return replace(settings, output="sigmoid")
    return settings


def _is_perceptron(settings: Settings) -> bool:
    return settings.topology.is_perceptron and not settings.module_class


def _get_sgd_option_names(settings: Settings) -> set[str]:
    """Return the options that keep the recipe's SGD. A rate alone does so only for the built-in network's classes."""
    keeps_sgd_with_rate = settings.task == "classification" and not settings.module_class
    return {"optimizer", "momentum", "nesterov", *(["eta"] if keeps_sgd_with_rate else [])}


def _resolve_output_range(settings: Settings, options: Options, dataset: Dataset) -> Settings:
    """Keep a sigmoid output only for targets from 0 to 1, and by default only behind the built-in network and cost."""
    labels = dataset.train.labels
    if settings.output != "sigmoid":
        return settings
    is_in_range = labels.dtype == np.uint8 or (labels.min() >= 0 and labels.max() <= 1)
    if "output" not in options and not settings.topology.cost_function.cancels_derivative:
        is_builtin = not (settings.module_class or settings.custom_loss)
        return settings if is_in_range and is_builtin else replace(settings, output="linear")
    if not is_in_range and not dataset.transform.takes_pixels:
        raise InputError(
            f"a sigmoid output is from 0 to 1, and the scaled targets are from {labels.min():.3g} to "
            f"{labels.max():.3g}: use `output='linear'` and `cost='quadratic'`"
        )
    return settings


def _resolve_continuous_defaults(settings: Settings, dataset: Dataset) -> Options:
    defaults: Options = {"eta": _CONTINUOUS_ETA} if settings.optimizer == "adamw" else {}
    if settings.module_class or settings.custom_optimizer:
        return defaults
    noise_variance = _estimate_noise_variance(dataset.train) if settings.task == "regression" else 0.0
    return defaults | {"l2": float(f"{_PRIOR_PRECISION * noise_variance:.2g}"), "steps": _STACK_STEPS}


def _estimate_noise_variance(train: Samples) -> float:
    """Return an upper estimate of the variance of the targets that the inputs do not explain.

    It is the smaller of two: half the mean squared difference from the nearest other sample, and the residual variance
    of a linear fit. With a Gaussian prior on the weights, the best λ is proportional to the true one.
    """
    x, y = (subsample_rows(values, _NOISE_SAMPLE_COUNT).astype(float) for values in (train.images, train.labels))
    x, y = x - x.mean(0), y - y.mean(0)
    distances = (x * x).sum(1) - 2 * x @ x.T
    np.fill_diagonal(distances, np.inf)
    variances = np.square(y - y[distances.argmin(1)]).mean(0) / 2
    if (degrees_of_freedom := len(x) - x.shape[1] - 1) > len(x) / 2:
        residuals = y - x @ np.linalg.lstsq(x, y)[0]
        variances = np.minimum(variances, np.square(residuals).sum(0) / degrees_of_freedom)
    return min(float(variances.mean()), 1.0)  # only a DataLoader's targets, which are not scaled, can exceed that


def _apply_defaults(settings: Settings, defaults: Options, given: Options) -> Settings:
    return replace(settings, **{name: value for name, value in defaults.items() if name not in given})


def _resolve_shape(settings: Settings, options: Options, dataset: Dataset) -> Options:
    height, width = dataset.transform.height, dataset.transform.width
    pixels, layers = dataset.transform.size, settings.layers
    is_binary = len(dataset.classes) == 2 and layers[-1] == 1
    output_count = 1 if is_binary else dataset.output_size
    if settings.task == "autoencoder" and not options.keys() & {"layers", "recipe", "module_class"}:
        width = 256 if pixels > 128 else 64
        layers = pixels, width, min(_MAX_CODE_SIZE, ceil(pixels / 3)), width, pixels
    inputs = f"{pixels} {'pixels' if dataset.transform.takes_pixels and dataset.transform.channels == 1 else 'inputs'}"
    if len(dataset.classes) == 1:
        raise InputError(f"there is nothing to learn: every image has the label {dataset.classes[0]!r}")
    defaults: Options = {"layers": (layers[0] if settings.external else pixels, *layers[1:-1], output_count)}
    if settings.topology.takes_images and "image" not in options:
        if height == 1:
            raise InputError("convolution and pooling need images, and the data holds plain rows: give `image_size`")
        defaults["image"] = height, width, dataset.transform.channels
    if "layers" in options and layers != defaults["layers"]:
        outputs = (
            f"{len(dataset.classes)} classes" if dataset.classes else f"{output_count} target{'s' * (output_count > 1)}"
        )
        raise InputError(f"the data has {inputs} and {outputs}, so it needs `layers={defaults['layers']}`")
    if settings.recipe == "quadrants" and not options.keys() & {"external", "pixels"}:
        quadrants, channels = compute_quadrant_inputs(height, width), dataset.transform.channels
        defaults["external"] = (*(channels * count for count in quadrants["external"][:4]), *settings.external[4:])
        defaults["pixels"] = tuple(pixel + k * height * width for pixel in quadrants["pixels"] for k in range(channels))
    elif settings.external and (
        max(settings.pixels) >= pixels if settings.pixels else sum(settings.external) != pixels
    ):
        raise InputError(f"the data has {inputs}, and `external` must add up to that")
    return defaults


def _resolve_distortion(settings: Settings, options: Options, dataset: Dataset) -> Options:
    height, width = dataset.transform.height, dataset.transform.width
    if min(height, width) < 2:
        if any(options.get(name) for name in (*_DISTORTIONS, "flip", "erase")):
            raise InputError("distortion needs images, and the data holds plain rows: give `image_size`")
        return dict.fromkeys((*_DISTORTIONS, "erase"), 0.0) | {"flip": False}
    scale = sqrt(height * width) / _MNIST_SIDE
    sigma = max(1.0, settings.elastic_sigma * scale)
    strengths = {name: getattr(settings, name) for name in _DISTORTIONS}
    if (
        dataset.classes
        and dataset.transform.cleaned
        and len(dataset.train) < _LARGE_SET_SIZE
        and not any(strengths.values())
    ):
        strengths = {name: RECIPES["quick"][name] for name in _DISTORTIONS}  # a small set of photos overfits
    scaled = {"shift": strengths["shift"] * scale, "elastic": strengths["elastic"] * scale**2}
    return strengths | scaled | {"elastic_sigma": sigma}


def _get_layer_kinds(settings: Settings) -> set[str]:
    return set(map(get_layer_kind, settings.layers))


def _resolve_learning_rate(settings: Settings, dataset: Dataset, sample_count: int) -> Options:
    """Keep the recipe's learning rate for its own network on MNIST-like data. Otherwise choose a conservative one."""
    if settings.optimizer == "adamw":
        return {"eta": 1e-3, "schedule": "linear", "warmup": 0.05}
    recipe = Settings(**RECIPES[settings.recipe])
    matches_recipe = all(
        getattr(settings, name) == getattr(recipe, name) for name in ("hidden", "output", "cost", "momentum")
    )
    matches_recipe = matches_recipe and _get_layer_kinds(settings) == _get_layer_kinds(recipe)
    suits_images = dataset.transform.mnist_style or settings.recipe in GENERAL_IMAGE_RECIPES
    if matches_recipe and suits_images and sample_count >= _LARGE_SET_SIZE and settings.batch_size >= recipe.batch_size:
        return {}
    eta = 1.0 if settings.cost == "quadratic" else 0.3
    eta *= 0.1 if settings.output == "linear" else 1  # δ lacks the sigmoid's factor of at most 1/4
    eta *= 3 if settings.hidden == "sigmoid" else 1  # σ′ is at most 1/4
    eta *= 1 - settings.momentum  # momentum scales each step by 1 / (1 − μ)
    eta = recipe.eta if matches_recipe else eta
    eta *= min(1, settings.batch_size / recipe.batch_size) ** 0.75
    sample_rows = subsample_rows(dataset.train.images)
    sample_rows = sample_rows / 255 if sample_rows.dtype == np.uint8 else sample_rows
    squared_norm = float((sample_rows**2).sum(1).mean())
    if not (
        matches_recipe or settings.topology.is_perceptron
    ):  # then a later layer may have far more inputs, each about ½
        squared_norm = max(
            squared_norm, max(columns for _, columns in settings.topology.weight_shapes) / 2, 3 * _MNIST_SQUARED_NORM
        )
    eta *= _MNIST_SQUARED_NORM / max(_MNIST_SQUARED_NORM, squared_norm)
    return {"eta": float(f"{eta:.2g}"), "schedule": "linear", "warmup": 0.03}
