"""Named settings, and how a user's options combine with them."""

import inspect
import os
from collections.abc import Callable, Sized
from dataclasses import fields
from difflib import get_close_matches
from functools import wraps
from os import PathLike, fspath
from typing import Any

from mnist_bp.config.settings import IN_MEMORY, READ_OPTIONS, Settings
from mnist_bp.errors import InputError

Options = dict[str, Any]


def compute_quadrant_inputs(height: int, width: int) -> Options:
    """The top-left, bottom-left, bottom-right and top-right quadrants feed layers 1 to 4, each column by column."""
    top, bottom = range(height // 2), range(height // 2, height)
    left, right = range(width // 2), range(width // 2, width)
    corners = [(top, left), (bottom, left), (bottom, right), (top, right)]
    quadrants = [[row * width + column for column in columns for row in rows] for rows, columns in corners]
    return {"external": (*map(len, quadrants), 0, 0, 0), "pixels": tuple(pixel for q in quadrants for pixel in q)}


_SOFTMAX_NESTEROV: Options = {
    "output": "softmax",
    "cost": "cross-entropy",
    "label_smoothing": 0.1,
    "momentum": 0.9,
    "nesterov": True,
    "schedule": "linear",
    "warmup": 0.03,
    "l2": 0.0,
    "batch_size": 256,
    "sampling": "shuffle",
    "steps": None,
    "validation": 0,
    "precision": "bf16",
}
_INPUT_DROPOUT = _SOFTMAX_NESTEROV | {"input_dropout": 0.15}
_DISTORTED = _SOFTMAX_NESTEROV | {
    "rotation": 18.0,
    "zoom": 0.14,
    "shear": 0.2,
    "shift": 1.5,
    "elastic": 36.0,
    "calm": 0.25,
}
_SPRINT = _SOFTMAX_NESTEROV | {
    "layers": (784, "conv24x5s2", "pool2", "norm", "conv32x3", "norm", 128, "norm", 10),
    "epochs": 1,
    "batch_size": 64,
    "eta": 0.6,
    "momentum": 0.8,
    "warmup": 0.1,
    "weight_decay": 3e-3,
    "precision": "float32",
}
_CONV_LAYERS = ("conv32x3", "norm", "conv32x3", "pool2", "norm", "conv64x3", "norm", "conv64x3", "pool2", "norm")
_CONV = _DISTORTED | {
    "layers": (784, *_CONV_LAYERS, 256, "norm", 10),
    "epochs": 50,
    "batch_size": 128,
    "eta": 0.25,
    "weight_decay": 1e-3,
    # Convolutions need less distortion than dense layers do.
    "rotation": 14.0,
    "zoom": 0.12,
    "shear": 0.14,
    "elastic": 26.0,
}
_RESNET_LAYERS = ("conv32x3p1", "norm", "conv64x3p1", "pool2", "norm", "res64x3", "conv128x3p1", "pool2", "norm")
_RESNET = _SOFTMAX_NESTEROV | {
    "layers": (784, *_RESNET_LAYERS, "res128x3", "globalavgpool", 10),
    "epochs": 40,
    "batch_size": 128,
    "eta": 0.2,
    "warmup": 0.1,
    "weight_decay": 5e-3,
    # A shift by part of a pixel blurs textures, which lowers the validation accuracy.
    "flip": True,
    "erase": 0.3,
    "calm": 0.25,
}

RECIPES: dict[str, Options] = {
    "shallow": {},
    "quadrants": {
        "layers": (32, 32, 32, 32, 64, 64, 64, 10),
        **compute_quadrant_inputs(28, 28),
        "biases": False,
        "init": "glorot",
        "l2": 0.0,
        "sampling": "shuffle",
        "steps": None,
        "epochs": 300,
        "validation": 0,
    },
    "quick": _DISTORTED | {"layers": (784, 768, 512, 256, 10), "epochs": 60, "eta": 0.25, "weight_decay": 2e-4},
    "best": _DISTORTED | {"layers": (784, 1024, 1024, 512, 10), "epochs": 400, "eta": 0.15, "weight_decay": 1.5e-4},
    "dropout": _INPUT_DROPOUT | {"layers": (784, 1024, 512, 10), "epochs": 50, "eta": 0.1, "weight_decay": 1e-3},
    "sprint": _SPRINT,
    "conv": _CONV,
    "resnet": _RESNET,
}
#: The recipes that were tuned on Fashion-MNIST. The learning rates of the others suit only MNIST-like images.
GENERAL_IMAGE_RECIPES = {"resnet"}

#: What a task replaces in any recipe. An autoencoder's output becomes linear unless its inputs are from 0 to 1.
#: ReLU units would die in its narrow layer.
_TASK_OPTIONS: dict[str, Options] = {
    "regression": {"output": "linear", "cost": "quadratic", "label_smoothing": 0.0},
    "autoencoder": {"hidden": "gelu", "output": "sigmoid", "cost": "quadratic", "label_smoothing": 0.0},
}
#: What a user's object replaces in any recipe, by the setting that names the object.
_USER_OBJECT_OPTIONS: dict[str, Options] = {
    "module_class": {"layers": (784, 10), "l2": 0.0},
    "custom_optimizer": {"momentum": 0.0, "nesterov": False, "l2": 0.0, "weight_decay": 0.0},
    "custom_scheduler": {"schedule": "constant", "warmup": 0.0},
    "custom_loss": {"label_smoothing": 0.0},
}

QUADRANTS_SAMPLE_COUNT = 10_000  # MNIST's first images, in place of the data that the network was published with


def normalise_options(options: Options) -> Options:
    """Check the names, drop None and convert paths to strings. `steps` sets `epochs` to None, and the reverse."""
    _check_option_names(options)
    given = {name: fspath(v) if isinstance(v, PathLike) else v for name, v in options.items() if v is not None}
    return {"steps": None, "epochs": None, **given} if given.keys() & {"steps", "epochs"} else given


def create_settings(options: Options) -> Settings:
    """Return the recipe's settings with `options` applied, before any default is resolved from the data."""
    options = normalise_options(options)
    name = options.get("recipe", "shallow")
    if name not in RECIPES:
        raise InputError(f"`recipe` must be one of {', '.join(RECIPES)}, not {name!r}")
    recipe = RECIPES[name] | _TASK_OPTIONS.get(str(options.get("task")), {})
    for key, replacements in _USER_OBJECT_OPTIONS.items():
        recipe |= replacements if key in options else {}
    if "module_class" in options and "external" in recipe:
        raise InputError(f"give either `model` or `recipe={name!r}`, which is a network of its own")
    if name == "quadrants" and "data" not in options:
        recipe["train_size"] = QUADRANTS_SAMPLE_COUNT
    if "external" in recipe and isinstance(options.get("layers"), Sized):
        # The quadrants stay with the first layers of the new depth.
        depth = sum(not isinstance(item, str) for item in options["layers"]) - 1
        if depth < 4 and "external" not in options:
            raise InputError(
                "`layers` needs at least five sizes with `recipe='quadrants'`, one for each quadrant and the output"
            )
        recipe["external"] = (recipe["external"] + (0,) * depth)[:depth]
    if "external" in options:
        recipe.pop("pixels", None)
    if options.get("optimizer") == "adamw" or options.get("momentum") == 0:
        recipe |= {"momentum": 0.0, "nesterov": False}
    if "eta" in options:
        recipe |= {"schedule": "constant", "warmup": recipe.get("warmup", 0.0) if "schedule" in options else 0.0}
    return Settings(**recipe | options)


def parse_read_options(options: Options) -> Settings:
    """Return settings that hold `options`, which describe a source for `evaluate` or `predict`."""
    for name in normalise_options(options).keys() - READ_OPTIONS:
        raise InputError(f"`{name}` is an option of training, and does not describe a file")
    return Settings(**normalise_options(options))


def extract_arrays(options: Options) -> tuple[Options, dict[str, Any]]:
    """Return `options` with IN_MEMORY for in-memory `data` and `test_data`, and those objects by name."""
    arrays = {name: options.get(name) for name in ("data", "test_data")}
    arrays = {name: value for name, value in arrays.items() if not isinstance(value, str | PathLike | None)}
    return options | dict.fromkeys(arrays, IN_MEMORY), arrays


def apply_global_seed(options: Options) -> Options:
    """Return `options` with the seed of `lightning.seed_everything`, if that was called and `seed` is not given."""
    global_seed = os.environ.get("PL_GLOBAL_SEED", "")
    if options.get("seed") is not None or not global_seed.isdecimal():
        return options
    return options | {"seed": int(global_seed) % 2**31}


def refuse_unknown_options[**P](owners: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Make a constructor raise InputError for an unknown keyword, and name the `owners` of another option of `fit`."""

    def decorate(constructor: Callable[P, None]) -> Callable[P, None]:
        parameters, class_name = inspect.signature(constructor).parameters, constructor.__qualname__.partition(".")[0]

        @wraps(constructor)
        def construct(*arguments: P.args, **options: P.kwargs) -> None:
            _check_option_names(options)
            for name in options.keys() - parameters.keys():
                raise InputError(f"`{name}` is not an option of {class_name}: it belongs to {owners}")
            constructor(*arguments, **options)

        return construct

    return decorate


def _check_option_names(options: Options) -> None:
    known_names = [setting.name for setting in fields(Settings)]
    for name in options.keys() - known_names:
        suggestion = "".join(f"; try {match!r}" for match in get_close_matches(name, known_names, 1))
        raise InputError(f"there is no option {name!r}{suggestion}")
