"""`Settings`, from which options, recipes, checkpoints and `hparams.yaml` all derive."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from math import ceil, inf
from numbers import Integral, Real
from types import UnionType
from typing import Any, get_args, get_origin

from mnist_bp.core.activations import HIDDEN_ACTIVATIONS, OUTPUT_ACTIVATIONS
from mnist_bp.core.costs import COSTS
from mnist_bp.core.initialisation import INITIALISATIONS
from mnist_bp.core.normalisation import BatchNorm
from mnist_bp.core.schedules import SCHEDULES
from mnist_bp.core.topology import Topology
from mnist_bp.core.updates import UpdateRule
from mnist_bp.errors import InputError, UnknownNameError

MAX_STEPS = 100_000_000
#: What `data` or `test_data` records for arrays, frames and torch data sets, which a run cannot read again.
IN_MEMORY = "(in memory)"


class _OptionGroup:
    """Creates the fields that `--help` lists under `title`."""

    def __init__(self, title: str) -> None:
        self.title = title

    def __call__(
        self,
        default: Any,
        help: str,
        metavar: str = "X",
        *,
        choices: Collection[str] = (),
        bounds: tuple[float, float] = (0, 1e30),
    ) -> Any:
        metadata = {"group": self.title, "help": help, "choices": choices, "bounds": bounds}
        return field(default=default, metadata={**metadata, "metavar": "|".join(choices) or metavar})


_data, _network, _learning = _OptionGroup("data"), _OptionGroup("network"), _OptionGroup("learning")
_regularisation, _distortion, _running = (
    _OptionGroup("regularisation"),
    _OptionGroup("distortion"),
    _OptionGroup("running"),
)


@dataclass(frozen=True)
class Settings:
    """The defaults are the `shallow` recipe."""

    recipe: str = _network(
        "shallow",
        "the settings to start from; any other option overrides them",
        "shallow|quadrants|quick|best|dropout|sprint|conv|resnet",
    )
    task: str = _network(
        "classification",
        "predict classes, continuous targets or the inputs themselves",
        choices=("classification", "regression", "autoencoder"),
    )
    layers: tuple[int | str, ...] = _network(
        (784, 100, 100, 10),
        "units in each layer, the input first; between them also conv16x5, res16x3, pool2, avgpool2, globalavgpool, "
        "norm, layernorm",
        "784,100,100,10",
    )
    external: tuple[int, ...] = _network((), "external inputs beside each layer below the output", "N,N,…")
    pixels: tuple[int, ...] = _network((), "")  # see Topology; too long to type, so from Python only
    image: tuple[int, ...] = _network((), "")  # see Topology; resolved from the data
    biases: bool = _network(True, "give the units biases")
    hidden: str = _network("relu", "the hidden layers' activation", choices=HIDDEN_ACTIVATIONS)
    output: str = _network("sigmoid", "the output layer's activation", choices=OUTPUT_ACTIVATIONS)
    cost: str = _network("quadratic", "the cost to minimise", choices=COSTS)
    init: str = _network("fan-in", "how the initial weights are drawn", choices=INITIALISATIONS)

    data: str | None = _data(None, "a data set's name, a file or a directory (default: mnist)", "SOURCE")
    test_data: str | None = _data(None, "a separate test file or directory", "SOURCE")
    label_column: str | None = _data(
        None, "where the labels are: a column's name, first, last, one-hot or none", "WHERE"
    )
    labels: str | None = _data(None, "the labels, where they are in a file of their own", "FILE")
    id_column: str | None = _data(None, "the column that identifies the rows, if its name does not show it", "NAME")
    input_columns: tuple[str, ...] = _data((), "use only these columns as inputs", "NAME,…")
    ignore_columns: tuple[str, ...] = _data((), "leave these columns out", "NAME,…")
    categorical_columns: tuple[str, ...] = _data((), "columns whose numbers are categories", "NAME,…")
    header: bool | None = _data(None, "whether a table has a row of names (default: by the types of its cells)")
    delimiter: str | None = _data(None, "a text table's separator (default: tab, semicolon, bar, comma or space)", "C")
    decimal: str | None = _data(None, "the decimal mark, for numbers that are valid with either", choices=(".", ","))
    encoding: str | None = _data(None, "a text table's encoding, such as cp1252 or utf-16 (default: utf-8)", "NAME")
    image_size: str | None = _data(None, "the images' size, if a file does not show it; none for features", "HxW")
    pixel_order: str | None = _data(None, "how images were flattened (default: rows)", choices=("rows", "columns"))
    adjust_images: str | None = _data(
        None,
        "invert and rescale test images, or take them as they are (default: refuse them)",
        choices=("auto", "none"),
    )
    clean_up: bool | None = _data(None, "crop and centre image files as photos of characters")
    standardise: bool = _data(True, "give a table's numeric columns mean 0 and standard deviation 1")
    validation: int | None = _data(None, "training images to hold out for validation; 0 for none", "N")
    train_size: int | None = _data(None, "train on only this many images", "N", bounds=(1, inf))

    optimizer: str = _learning("sgd", "the update rule", choices=("sgd", "adamw"))
    eta: float = _learning(1.0, "the learning rate η; constant unless --schedule is given too", bounds=(1e-30, 1e30))
    schedule: str = _learning("constant", "how η falls to zero over the run", choices=SCHEDULES)
    warmup: float = _learning(0.0, "the fraction of the run over which η first rises from zero", bounds=(0, 0.99))
    momentum: float = _learning(0.0, "SGD's momentum", bounds=(0, 0.9999))
    nesterov: bool = _learning(False, "use Nesterov's momentum")
    clip_norm: float = _learning(0.0, "scale the gradient down to at most this norm; 0 for no clipping")
    batch_size: int = _learning(100, "samples in a mini-batch", "N", bounds=(1, 1_000_000))
    sampling: str = _learning("replacement", "how mini-batches are drawn", choices=("replacement", "shuffle"))
    steps: int | None = _learning(50_000, "mini-batches to train for", "N", bounds=(1, MAX_STEPS))
    epochs: int | None = _learning(None, "passes over the training set, in place of --steps", "N", bounds=(1, inf))
    class_weight: str = _learning(
        "none", "balanced weights each class's cost by the inverse of its frequency", choices=("none", "balanced")
    )
    seed: int = _learning(0, "the seed of every random draw", "N", bounds=(0, 2**31 - 1))

    l2: float = _regularisation(5.0, "λ in the penalty (λ/2n) Σw²")
    l1: float = _regularisation(0.0, "λ in the penalty (λ/n) Σ|w|")
    weight_decay: float = _regularisation(0.0, "decoupled decay, as in AdamW: each step scales w by 1 − ηX")
    dropout: float = _regularisation(0.0, "the fraction of hidden units dropped", bounds=(0, 0.99))
    input_dropout: float = _regularisation(0.0, "the fraction of pixels dropped", bounds=(0, 0.99))
    label_smoothing: float = _regularisation(
        0.0, "the fraction of each target spread over all classes", bounds=(0, 0.99)
    )

    rotation: float = _distortion(0.0, "rotate training images by up to this angle", "DEGREES", bounds=(0, 30))
    zoom: float = _distortion(0.0, "stretch each axis by up to this fraction", bounds=(0, 0.5))
    shear: float = _distortion(0.0, "slant by up to this many pixels a row", bounds=(0, 1))
    shift: float = _distortion(0.0, "move by up to this distance along each axis", "PIXELS", bounds=(0, 1000))
    elastic: float = _distortion(0.0, "the strength α of elastic distortion", bounds=(0, 1000))
    elastic_sigma: float = _distortion(5.0, "its smoothness σ", "PIXELS", bounds=(1, 1000))
    flip: bool = _distortion(False, "mirror half of the training images left to right")
    erase: float = _distortion(
        0.0, "in half of them, zero a rectangle of up to this fraction of the area", "FRACTION", bounds=(0, 1)
    )
    calm: float = _distortion(0.0, "the last fraction of the run, over which distortion falls to half", bounds=(0, 1))

    split_seed: int | None = _running(
        None, "the seed of the validation split of your own data (default: --seed)", "N", bounds=(0, 2**31 - 1)
    )
    start_from: str | None = _running(None, "fine-tune this run's model on --data", "RUN")
    # The names of the Python objects that were passed to `fit`, which a run cannot store:
    model_class: str | None = _running(None, "")  # `model`, if it is a Classifier
    module_class: str | None = _running(None, "")  # any other `model`; `layers` then holds its input and output sizes
    custom_optimizer: str | None = _running(None, "")
    custom_scheduler: str | None = _running(None, "")
    custom_loss: str | None = _running(None, "")
    engine: str | None = _running(None, "default: fused in one process, else function", choices=("fused", "function"))
    precision: str = _running("float32", "the precision of matrix products", choices=("float32", "bf16"))
    gpus: int = _running(0, "CUDA devices to train on", "N", bounds=(0, 1024))
    processes: int = _running(1, "CPU processes to split each mini-batch across", "N", bounds=(1, 256))
    threads: int | None = _running(None, "the most CPU threads to use (default: one a core)", "N", bounds=(1, 1024))
    eval_every: int | None = _running(None, "default: about a fiftieth of the run", "STEPS", bounds=(1, inf))
    dashboards: bool = _running(True, "log each layer's statistics and images to TensorBoard, and draw the curves")
    stop_on_collapse: bool = _running(True, "stop a run that gives NaN, dies or stays at chance")

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not None or not isinstance(setting.type, UnionType):
                object.__setattr__(self, setting.name, _validate_value(setting.name, value, setting.metadata))
        if (self.steps is None) == (self.epochs is None):
            raise InputError("give either `steps` or `epochs`")
        if self.nesterov and not self.momentum:
            raise InputError("`nesterov` needs a `momentum` above 0")
        if self.momentum and self.optimizer != "sgd":
            raise InputError("`momentum` needs `optimizer='sgd'`")
        if self.gpus and self.processes > 1:
            raise InputError("give `gpus` or `processes`, not both")
        if self.engine == "fused" and (self.processes > 1 or self.gpus > 1):
            raise InputError("`engine='fused'` runs in one process; several need `engine='function'`")
        if self.task != "classification":
            for name, default in (("label_smoothing", 0), ("class_weight", "none")):
                if getattr(self, name) != default:
                    raise InputError(f"`{name}` needs classes, and `task={self.task!r}` has none")
        _ = self.topology  # its constructor validates it

    @cached_property
    def topology(self) -> Topology:
        return Topology(**{part.name: getattr(self, part.name) for part in fields(Topology)})

    @property
    def distorts(self) -> bool:
        return any((self.rotation, self.zoom, self.shear, self.shift, self.elastic, self.flip, self.erase))

    @property
    def has_custom_step(self) -> bool:
        """Whether a user's module, optimizer or loss replaces the built-in one."""
        return bool(self.module_class or self.custom_optimizer or self.custom_loss)

    @cached_property
    def is_random(self) -> bool:
        """Whether a step uses distortion or dropout."""
        return bool(self.distorts or self.dropout or self.input_dropout)

    @cached_property
    def needs_batch_of_two(self) -> bool:
        """Whether a batch normalisation layer gets one value per channel from each sample, so needs two samples."""
        stack = self.topology.stack
        return any(stack[name].inputs.positions == 1 for name in self.topology.get_layer_names(BatchNorm))

    def check_output_layer(self) -> None:
        """Raise InputError for a softmax that the targets cannot train."""
        if self.output == "softmax" and self.task != "classification":
            raise InputError(f"`output='softmax'` needs classes, and `task={self.task!r}` has none")
        if self.output == "softmax" and self.layers[-1] == 1:
            raise InputError("the softmax of one output is always 1: use `output='sigmoid'`")

    def check_shard_size(self, process_count: int) -> None:
        """Raise InputError if each process's part of a mini-batch is too small for batch normalisation."""
        if self.batch_size < 2 * process_count and self.needs_batch_of_two:
            per_process = " in each process" if process_count > 1 else ""
            raise InputError(
                f"batch normalisation after a dense layer needs at least 2 samples{per_process}: "
                f"use `batch_size={2 * process_count}` or more, or layernorm in place of norm in `layers`"
            )

    def count_steps(self, sample_count: int) -> int:
        return self.steps or (self.epochs or 0) * ceil(sample_count / self.batch_size)

    def create_update_rule(self, sample_count: int) -> UpdateRule:
        adam = self.optimizer == "adamw"
        return UpdateRule(
            adam, self.momentum, self.nesterov, self.l2 / sample_count, self.l1 / sample_count, self.weight_decay
        )

    def to_dict(self, names: Collection[str] | None = None) -> dict[str, Any]:
        """Return all settings, or those in `names`, as values that YAML and a weights-only checkpoint can hold."""
        values = {setting.name: getattr(self, setting.name) for setting in fields(self)}
        chosen = {name: value for name, value in values.items() if names is None or name in names}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in chosen.items()}


def _list_options(*groups: _OptionGroup) -> frozenset[str]:
    titles = [group.title for group in groups]
    return frozenset(setting.name for setting in fields(Settings) if setting.metadata["group"] in titles)


MODEL_OPTIONS, DATA_OPTIONS = _list_options(_network, _learning, _regularisation, _distortion), _list_options(_data)
LENGTH_OPTIONS = frozenset({"steps", "epochs"})
#: The options that describe how any one source is read.
READ_OPTIONS = DATA_OPTIONS - {"data", "test_data", "standardise", "validation", "train_size"}
#: For each setting that names a user's object, the argument of `fit` that takes the object.
USER_OBJECT_ARGUMENTS = {
    "model_class": "model",
    "module_class": "model",
    "custom_optimizer": "optimizer",
    "custom_scheduler": "scheduler",
    "custom_loss": "loss",
}
REGULARISATION_OPTIONS = _list_options(_regularisation)


@cache
def get_setting_type(name: str) -> type:
    """Return a setting's type, without `| None` and without its item type."""
    annotation: Any = Settings.__annotations__[name]
    return get_args(annotation)[0] if isinstance(annotation, UnionType) else get_origin(annotation) or annotation


def _validate_value(name: str, value: Any, metadata: Any) -> Any:
    """Return `value` as the built-in type of the setting `name`, or raise InputError."""
    kind = get_setting_type(name)
    low, high = metadata["bounds"]
    if name == "label_column" and isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    if name.endswith("_columns"):
        items = value.split(",") if isinstance(value, str) else value if isinstance(value, Collection) else [value]
        return tuple(str(item).strip() for item in items)
    if kind is tuple:
        item_types = (Integral, str) if name == "layers" else Integral
        is_valid = isinstance(value, Collection) and not isinstance(value, str)
        is_valid = is_valid and all(isinstance(item, item_types) for item in value)
        expected = "a list of integers" + " and layer names" * (name == "layers")
    elif kind in (int, float):
        is_valid = isinstance(value, Integral if kind is int else Real) and low <= value <= high
        range_text = "above 0" if 0 < low < 1 else f"of at least {low}" if high >= 1e30 else f"from {low} to {high}"
        expected = f"{'an integer' if kind is int else 'a number'} {range_text}"
    elif metadata["choices"] and not (isinstance(value, str) and value in metadata["choices"]):
        raise UnknownNameError(name, value, metadata["choices"])
    else:
        is_valid, expected = isinstance(value, kind), f"a {kind.__name__}"
    if not is_valid:
        raise InputError(f"`{name}` must be {expected}, not {value!r}")
    return tuple(item if isinstance(item, str) else int(item) for item in value) if kind is tuple else kind(value)
