"""The LightningModule, for a user's own Trainer and for `fit`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cached_property
from math import isfinite
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from mnist_bp.config.recipes import (
    Options,
    apply_global_seed,
    create_settings,
    normalise_options,
    refuse_unknown_options,
)
from mnist_bp.config.settings import LENGTH_OPTIONS, MODEL_OPTIONS, Settings
from mnist_bp.core.schedules import compute_learning_rates
from mnist_bp.core.sweeps import normalise_uint8
from mnist_bp.core.topology import Topology
from mnist_bp.data.dataset import Dataset
from mnist_bp.data.transform import InputTransform
from mnist_bp.errors import InputError
from mnist_bp.nn.network import Network
from mnist_bp.nn.optimizer import Optimizer, clip_gradient_norm
from mnist_bp.runs import checkpoint
from mnist_bp.runs.architecture import Architecture
from mnist_bp.runs.migrations import MODEL
from mnist_bp.training.augmentation import Augmentation, AugmentationState
from mnist_bp.training.callbacks.dashboards.trainer_callback import create_default_callbacks
from mnist_bp.training.data_inspection import TrainingData, inspect_train_dataloader
from mnist_bp.training.datamodule import DataModule, format_batch
from mnist_bp.training.defaults import resolve_defaults, resolve_output_layer
from mnist_bp.training.lightning_internals import (
    get_attached_trainer,
    is_logging_step,
    set_step_metric,
    write_to_loggers,
)
from mnist_bp.training.log_buffer import LogBuffer
from mnist_bp.training.metrics import compute_balanced_weights
from mnist_bp.training.tasks import Task, create_task

Batch = tuple[Tensor, Tensor]

_CLASS_WEIGHTS_KEY = "class_weights"


class Classifier(LightningModule):
    """A network trained by hand-written backpropagation, on batches of (inputs, targets), for any `task`.

    The parameters are those of `mnist_bp.fit` for the network, learning, regularisation and distortion. None selects
    the default, which depends on the recipe and on the Trainer's data.
    """

    #: The description of a user's module that is `network`, if it can be rebuilt without its code.
    architecture: Architecture | None = None
    #: The shape of one sample's outputs.
    output_shape: tuple[int, ...] = (-1,)
    #: The `loss` that was passed to `fit`.
    loss_function: Callable[[Tensor, Tensor], Tensor] | None = None

    @refuse_unknown_options("the DataModule or the Trainer")
    def __init__(
        self,
        *,
        recipe: str | None = None,
        task: str | None = None,
        layers: Sequence[int | str] | None = None,
        external: Sequence[int] | None = None,
        pixels: Sequence[int] | None = None,
        image: Sequence[int] | None = None,
        biases: bool | None = None,
        hidden: str | None = None,
        output: str | None = None,
        cost: str | None = None,
        init: str | None = None,
        optimizer: str | None = None,
        eta: float | None = None,
        schedule: str | None = None,
        warmup: float | None = None,
        momentum: float | None = None,
        nesterov: bool | None = None,
        clip_norm: float | None = None,
        batch_size: int | None = None,
        sampling: str | None = None,
        steps: int | None = None,
        epochs: int | None = None,
        class_weight: str | None = None,
        seed: int | None = None,
        l2: float | None = None,
        l1: float | None = None,
        weight_decay: float | None = None,
        dropout: float | None = None,
        input_dropout: float | None = None,
        label_smoothing: float | None = None,
        rotation: float | None = None,
        zoom: float | None = None,
        shear: float | None = None,
        shift: float | None = None,
        elastic: float | None = None,
        elastic_sigma: float | None = None,
        flip: bool | None = None,
        erase: float | None = None,
        calm: float | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name in MODEL_OPTIONS}
        super().__init__()
        #: The options that were given explicitly.
        self.options = normalise_options(apply_global_seed(options))
        settings = create_settings(self.options)
        self.settings = resolve_output_layer(settings, self.options, settings.topology.sizes[-1])
        self.task: Task = create_task(self.settings, None)
        self.network = Network(self.settings.topology, self.settings.init, self.settings.seed)
        self._initialisation = self.settings.init, self.settings.seed
        # These come from the data or from a checkpoint.
        self.classes: tuple[str, ...] = ()
        self.transform: InputTransform | None = None
        self.sample_count = 0
        self.class_weights: Tensor | None
        self.register_buffer("class_weights", None, persistent=False)
        # `fit` sets these two: the random state of the next step, and the destination of `log`.
        self.draws: AugmentationState | None = None
        self.log_buffer: LogBuffer | None = None
        self._stage: str | None = None
        self._data_error: InputError | None = None
        self._save_settings(self.options.keys())

    def forward(self, images: Tensor) -> Tensor:
        """Return the output layer's z: for classification, logits of shape (batch_size, class_count)."""
        return self.network(images)

    def training_step(self, batch: Batch, batch_idx: int = 0) -> dict[str, Tensor]:
        images, labels = self.task.split_batch(batch)
        settings = self.settings
        # An epoch's last batch may hold one sample, which has no batch statistics.
        is_single_sample = len(images) == 1 and self.needs_batch_of_two
        if is_single_sample:
            with use_evaluation_mode(self.network):
                logits = self._forward_augmented(images, batch_idx)
        else:
            logits = self._forward_augmented(images, batch_idx) if settings.is_random else self(images)
        loss = cost = self.compute_cost(logits, labels)
        if is_single_sample:  # the same value, with the gradient of one sample in a full batch
            loss = cost.detach() + (cost - cost.detach()) / settings.batch_size
        logits = logits.detach()
        if trainer := self._get_own_trainer():
            self._log_training_step(trainer, cost.detach(), batch_idx)
        return {"loss": loss, "logits": logits}

    def validation_step(self, batch: Batch, batch_idx: int = 0) -> None:
        metrics, options = self._log_evaluation("val", batch)
        if self.log_buffer is None:  # for callbacks to monitor; DashboardCallback writes these tags to the loggers
            self.log("cost/validation", metrics["loss"], logger=False, **options)
            self.log(f"{self.task.metric_name}/validation", metrics[self.task.metric_name], logger=False, **options)

    def test_step(self, batch: Batch, batch_idx: int = 0) -> None:
        self._log_evaluation("test", batch)

    def _log_evaluation(self, prefix: str, batch: Batch) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs, targets = self.task.split_batch(batch)
        logits = self(inputs)
        cost, metric = self.score(logits, targets)
        metrics = {"loss": cost, self.task.metric_name: metric} | self.task.accumulate_metrics(prefix, logits, targets)
        options = {"batch_size": len(inputs), "sync_dist": True, "metric_attribute": "task"}
        for name, value in metrics.items():
            self.log(f"{prefix}_{name}", value, prog_bar=prefix == "val", **options)
        return metrics, options

    def predict_step(self, batch: Batch | Tensor, batch_idx: int = 0) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def compute_cost(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the mean cost that training minimises, with label smoothing and class weights but no penalties."""
        if self.loss_function is None:
            return self.compute_builtin_cost(logits, self.task.prepare_targets(targets))
        logits = logits.float()  # autocast's 16 bits speed up only the matrix products
        return self.loss_function(logits, self.task.format_targets(logits, targets))

    def compute_builtin_cost(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.network.cost(logits, targets, self.settings.label_smoothing, self.class_weights)

    def set_loss_function(self, loss_function: Callable[[Tensor, Tensor], Tensor], dataset: Dataset) -> None:
        """Use `loss_function(outputs, targets)` as the cost. Raises InputError if it fails on `dataset`."""
        vars(self)["loss_function"] = loss_function  # not as a submodule, which the state dict would include
        train = dataset.train
        inputs, targets = format_batch(
            torch.tensor(train.images[:3]), torch.tensor(train.labels[:3]), dataset.transform
        )
        with torch.enable_grad(), use_evaluation_mode(self):
            outputs = self(inputs)
            try:
                loss = self.compute_cost(outputs, targets)
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                targets = self.task.format_targets(outputs, targets)
                raise InputError(
                    f"`loss` fails on outputs of shape {tuple(outputs.shape)} and {targets.dtype} targets of shape "
                    f"{tuple(targets.shape)}: {str(error).partition(chr(10))[0]}"
                ) from error
        if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad):
            raise InputError("`loss(outputs, targets)` must return a differentiable scalar, such as the batch's mean")

    def score(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cost and the task's metric: the accuracy or the RMSE."""
        return self.compute_cost(logits, targets), self.task.compute_metric(logits, targets)

    @property
    def needs_batch_of_two(self) -> bool:
        return self.settings.needs_batch_of_two

    def count_multiply_adds(self) -> tuple[int, int]:
        """Return the number of multiply-adds in one sample's forward pass, and the number of weights."""
        return self.settings.topology.multiply_adds, self.settings.topology.weight_count

    def log(self, name: str, value: Any, *arguments: Any, **options: Any) -> None:
        if self.log_buffer is None:
            super().log(name, value, *arguments, **options)
        else:
            self.log_buffer.add(name, value)

    def _log_training_step(self, trainer: Trainer, cost: Tensor, index: int) -> None:
        set_step_metric(trainer, "train_loss", cost)
        if trainer.loggers and is_logging_step(trainer, index):
            write_to_loggers(trainer, {"train_loss": cost})

    def configure_callbacks(self) -> Any:
        return create_default_callbacks(trainer) if (trainer := self._get_own_trainer()) else []

    def _get_own_trainer(self) -> Trainer | None:
        """Return the user's Trainer, or None inside `fit` and in a hand-written loop."""
        return get_attached_trainer(self) if self.log_buffer is None else None

    # Distortion and dropout.

    @cached_property
    def augmentation(self) -> Augmentation:
        return Augmentation(self.settings, self.transform)

    def _forward_augmented(self, images: Tensor, batch_index: int) -> Tensor:
        inputs, masks = self.augmentation(images, self.draws or self._get_trainer_draws(batch_index))
        if images.ndim > 2:
            inputs = inputs.reshape(images.shape)
        if self.dtype != torch.float32:
            inputs, masks = normalise_uint8(inputs).to(self.dtype), [mask.to(self.dtype) for mask in masks]
        if not masks:
            return self(inputs)
        # Through a hook, so that the masks reach the network under any override of `forward`.
        with self.network.register_forward_pre_hook(lambda _, arguments: (*arguments, masks)):
            return self(inputs)

    def _get_trainer_draws(self, batch_index: int) -> AugmentationState | None:
        """Return the state for this batch as a part of one optimizer step, which processes and accumulation split."""
        if not (self.settings.is_random and (trainer := self._get_own_trainer())):
            return None
        accumulation_count = trainer.accumulate_grad_batches
        part_index = batch_index % accumulation_count * trainer.world_size + trainer.global_rank
        offset = part_index * self.settings.batch_size // (accumulation_count * trainer.world_size)
        step = torch.tensor(trainer.global_step, dtype=torch.float64, device=self.device)
        return AugmentationState.at(step, self.settings, self.total_steps, offset)

    # The optimizer and its schedule.

    @property
    def eta(self) -> float:
        """The peak learning rate. Assigning to it, as `Tuner.lr_find` does, equals passing `eta`."""
        return self.settings.eta

    @eta.setter
    def eta(self, value: float) -> None:
        explicit = create_settings(self.options | {"eta": value})
        self.options["eta"] = explicit.eta
        self.settings = replace(self.settings, eta=explicit.eta, schedule=explicit.schedule, warmup=explicit.warmup)
        self._save_settings({"eta", "schedule", "warmup"})

    lr = eta

    @cached_property
    def total_steps(self) -> int:
        """The number of optimizer steps that the schedules span."""
        if not self.options.keys() & LENGTH_OPTIONS:
            estimate = self.trainer.estimated_stepping_batches
            if isfinite(estimate) and estimate > 0:
                return int(estimate)
        return self.settings.count_steps(self.sample_count)

    def create_optimizer(self) -> Optimizer:
        optimizer = Optimizer.from_network(
            self.network, self.settings.eta, self.settings.create_update_rule(self.sample_count)
        )
        optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if others := [parameter for parameter in self.parameters() if parameter not in optimized]:  # a subclass's
            optimizer.add_param_group({"params": others, "regularised": False})
        return optimizer

    def configure_optimizers(self) -> Any:
        self._raise_data_error()
        optimizer, initial_eta = self.create_optimizer(), self.settings.eta
        if self.settings.schedule == "constant" and not self.settings.warmup:
            return optimizer

        def compute_factor(step: int) -> float:
            settings, steps = self.settings, torch.tensor(step, dtype=torch.float64)
            peak = settings.eta / initial_eta  # a LearningRateFinder callback changes `eta` after this method
            return float(compute_learning_rates(peak, settings.schedule, settings.warmup, steps, self.total_steps))

        scheduler = LambdaLR(optimizer, compute_factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(self, optimizer: Any, *arguments: Any, **options: Any) -> None:
        if self.settings.clip_norm:
            clip_gradient_norm(self.parameters(), self.settings.clip_norm)
        super().configure_gradient_clipping(optimizer, *arguments, **options)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if "steps" in self.options and self.trainer.global_step >= self.total_steps:  # `epochs` sets this key too
            self.trainer.should_stop = True

    # Adapting to the data.

    def setup(self, stage: str) -> None:
        self.adapt_to_data(stage)

    def adapt_to_data(self, stage: str) -> None:
        """Resolve the defaults from the Trainer's data.

        An InputError is deferred: Lightning loads `ckpt_path` later, and the checkpoint's model may suit the data.
        """
        if self.log_buffer is None:  # `fit` binds its data itself
            self._stage, self._data_error = stage, None
            try:
                self._bind_trainer_data(self.get_fixed_options())
            except InputError as error:
                self._data_error = error

    def _raise_data_error(self) -> None:
        if self._data_error:
            raise self._data_error

    on_fit_start = on_validation_start = on_test_start = on_predict_start = _raise_data_error

    def get_fixed_options(self) -> Options:
        """Return the options that data cannot change: the explicit ones and, once bound, the task and topology."""
        names = ["task", *(field.name for field in fields(Topology))] if self.transform else []
        return self.settings.to_dict(names) | self.options

    def _bind_trainer_data(self, options: Options) -> None:
        trainer, is_training = self.trainer, self._stage == "fit"
        if isinstance(datamodule := getattr(trainer, "datamodule", None), DataModule):
            options = options | {"task": datamodule.agree_on_task(options.get("task"))}
        settings = create_settings(options)
        if isinstance(datamodule, DataModule):
            dataset = datamodule.read(self.transform, self.classes)
            data = TrainingData.from_dataset(dataset, replace(settings, batch_size=datamodule.batch_size))
        elif is_training:
            data = inspect_train_dataloader(trainer, settings)
        else:
            return
        if self.transform and not is_training:
            return
        part_count = trainer.world_size * trainer.accumulate_grad_batches
        batch_size = data.batch_size * part_count
        if is_training and not self.transform and options.get("batch_size", batch_size) != batch_size:
            raise InputError(f"`batch_size={options['batch_size']}`, but a step of this Trainer takes {batch_size}")
        settings = resolve_defaults(replace(settings, batch_size=batch_size), options, data.dataset, data.sample_count)
        if is_training:
            settings.check_shard_size(part_count)
        self.bind_data(settings, data)

    def bind_data(self, settings: Settings, data: TrainingData) -> None:
        """Adopt the `settings` that were resolved for `data`. A trained module keeps its classes and its transform."""
        self._update_network(settings)
        self.settings, self.sample_count, self._data_error = settings, data.sample_count, None
        self.classes, self.transform = self.classes or data.dataset.classes, self.transform or data.dataset.transform
        self.task, self.class_weights = create_task(settings, self.transform), None
        if data.class_counts is not None:
            self.class_weights = compute_balanced_weights(data.class_counts).to(next(self.network.parameters()))
        for name in ("augmentation", "total_steps"):
            vars(self).pop(name, None)
        self._save_settings(MODEL_OPTIONS - LENGTH_OPTIONS | self.options.keys())

    def _update_network(self, settings: Settings, keeps_weights: bool = True) -> None:
        """Make the network match `settings`, without discarding weights that were loaded, trained or frozen."""
        topology, initialisation = self.network.topology, (settings.init, settings.seed)
        is_compatible = _are_equivalent(topology, settings.topology)
        if is_compatible and (initialisation == self._initialisation or not keeps_weights):
            return
        if keeps_weights and _is_modified(self.network, Network(topology, *self._initialisation)):
            if is_compatible:
                return
            changes = [
                f"`{field.name}={getattr(settings, field.name)!r}`"
                for field in fields(Topology)
                if getattr(topology, field.name) != getattr(settings.topology, field.name)
            ]
            raise InputError(
                f"training needs a network with {', '.join(changes)}, and rebuilding it would discard weights that "
                "were loaded, changed or frozen: pass that to Classifier"
            )
        network, self._initialisation = Network(settings.topology, *initialisation), initialisation
        if is_compatible:
            self.network.load_state_dict(network.state_dict())
        else:
            self.network = network.to(self.network.weights[0])

    def _save_settings(self, names: Any) -> None:
        self.save_hyperparameters(self.settings.to_dict(names))

    # Checkpoints are Lightning's, with the entries that `mnist_bp.load` needs.

    def overrides(self, *names: str) -> list[str]:
        """Return those of the method `names` that this instance's class overrides."""
        return [name for name in names if is_overridden(name, self, Classifier)]

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        if self.transform:
            forward_class = type(self).__name__ if self.overrides("forward") else None
            checkpoint.add_model_description(
                content, self.settings, self.classes, self.transform, forward_class, self.architecture
            )
        if self.class_weights is not None:
            content[_CLASS_WEIGHTS_KEY] = self.class_weights.cpu()

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        if MODEL not in content or self.log_buffer is not None:
            return
        saved_settings, self.classes, self.transform = checkpoint.read_model_description(content)
        if saved_settings.module_class:
            raise InputError(f"the checkpoint holds a {saved_settings.module_class}: open it with mnist_bp.load")
        options = saved_settings.to_dict(MODEL_OPTIONS - LENGTH_OPTIONS) | self.options
        self.settings, self._data_error = create_settings(options), None
        self.task = create_task(self.settings, self.transform)
        self._update_network(self.settings, keeps_weights=False)
        if self.settings.class_weight == "balanced":
            self.class_weights = content.get(_CLASS_WEIGHTS_KEY)
        if self._stage and self._get_own_trainer():
            self._bind_trainer_data(options)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **options: Any) -> Self:
        """Load a checkpoint of any format. `weights_only` defaults to True, so no code in the file runs."""
        options.setdefault("weights_only", True)
        return super().load_from_checkpoint(checkpoint.upgrade_source(checkpoint_path), *args, **options)


@contextmanager
def use_evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Put `module` in evaluation mode, and restore each submodule's own mode afterwards."""
    modes = {submodule: submodule.training for submodule in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for submodule, is_training in modes.items():
            submodule.training = is_training


def _are_equivalent(first: Topology, second: Topology) -> bool:
    """Return whether two topologies are equal, except that one may infer the `image` that the other states."""
    if replace(first, image=()) != replace(second, image=()):
        return False
    return all(a.outputs == b.outputs for a, b in zip(first.stack.values(), second.stack.values(), strict=True))


def _is_modified(network: Network, initial_network: Network) -> bool:
    state, initial_state = network.state_dict(), initial_network.state_dict()
    return (
        state.keys() != initial_state.keys()
        or not all(torch.equal(tensor, initial_state[name].to(tensor)) for name, tensor in state.items())
        or not all(parameter.requires_grad for parameter in network.parameters())
    )
