"""One training step for several models of one shape, whose tensors are stacked so that they share each kernel."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from mnist_bp.core.updates import PENALTIES
from mnist_bp.training.augmentation import AugmentationState
from mnist_bp.training.classifier import Batch
from mnist_bp.training.engines import FusedEngine
from mnist_bp.training.steps import StepInputs, StepRunner

_LAYERS_PATH = "classifier.network.layers"


class _TrainingStep(nn.Module):
    """`functional_call` calls only `forward`."""

    def __init__(self, classifier: Any) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.classifier.training_step(batch, 0)


class StackedSteps(StepRunner):
    """Runs the classifier's own `training_step` under `torch.vmap`, and its optimizer on the stacked tensors.

    The state of each of `members` becomes a view of the stack. A step's `rows` are the members' mini-batches one after
    another, and its `key`, `strength` and `eta` have one value for each member.
    """

    def __init__(self, members: Sequence[StepRunner]) -> None:
        first, self.model_count = members[0], len(members)
        vars(self).update(vars(first))
        self.module, self.optimizer = deepcopy((first.module, first.optimizer))
        self._training_step = _TrainingStep(self.module)
        names = {parameter: name for name, parameter in self._training_step.named_parameters()}
        originals = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self._shapes = {names[parameter]: parameter.shape for parameter in originals}
        self.parameters = [
            _stack(tensors).requires_grad_() for tensors in zip(*(x.parameters for x in members), strict=True)
        ]
        # The copy's buffers, which are running averages, become the stacks of the members' own.
        averages = dict(self.module.network.layers.named_buffers(_LAYERS_PATH))
        self._shapes |= {name: average.shape for name, average in averages.items()}
        member_averages = (member.module.network.layers.buffers() for member in members)
        for average, *tensors in zip(averages.values(), *member_averages, strict=True):
            average.data = _stack(tensors)
        stacks = dict(zip(originals, self.parameters, strict=True))
        self.optimizer.state.clear()
        for index, parameter in enumerate(self.parameters):
            states = [member.optimizer.get_state(member.parameters[index]) for member in members]
            self.optimizer.state[parameter] = {name: _stack([state[name] for state in states]) for name in states[0]}
        self._penalties = {
            name: torch.tensor([[[x.optimizer.param_groups[0][name]]] for x in members], device=self.device)
            for name in PENALTIES
            if first.optimizer.param_groups[0][name]
        }
        for group in self.optimizer.param_groups:
            group |= self._penalties | {"params": [stacks[parameter] for parameter in group["params"]]}

    @property
    def state(self) -> list[Tensor]:
        return [*super().state, *self._penalties.values()]

    def run_step(
        self, inputs: StepInputs, backward: Callable[[Tensor], None] = Tensor.backward, offset: int = 0
    ) -> tuple[Tensor, Tensor, Tensor]:
        count = self.model_count
        self.set_learning_rate(
            inputs.eta.view(count, 1, 1), inputs.step_index if self.settings.optimizer == "adamw" else 0
        )
        images, labels = (tensor.unflatten(0, (count, -1)) for tensor in self.get_batch(inputs.rows))
        parameters = {
            name: stack.view(count, *shape)
            for (name, shape), stack in zip(
                self._shapes.items(), [*self.parameters, *self.module.network.layers.buffers()], strict=True
            )
        }
        with torch.autocast(self.device.type, torch.bfloat16, self.precision == "bf16", cache_enabled=False):
            output = torch.vmap(self._run_one_model)(parameters, (images, labels), inputs.key, inputs.strength)
        backward(output["loss"].sum())  # each model's parameters affect only its own cost
        self.update_parameters()
        return output["loss"].detach(), output["logits"], labels

    def compute_metric(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.vmap(super().compute_metric)(outputs, targets)

    def _run_one_model(self, parameters: dict[str, Tensor], batch: Batch, key: Tensor, strength: Tensor) -> Any:
        self.module.draws = AugmentationState(key, strength)
        try:
            return torch.func.functional_call(self._training_step, parameters, (batch,))
        finally:
            self.module.draws = None


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    """Return a stack of matrices, in which a vector is one row, and make each of `tensors` a view of it."""
    stack = torch.stack([torch.atleast_2d(tensor.detach()) for tensor in tensors])
    for tensor, matrix in zip(tensors, stack.detach(), strict=True):
        tensor.data = matrix.view(tensor.shape)
    return stack


class StackedEngine(FusedEngine):
    steps: StackedSteps

    def run_members(self, inputs: Sequence[StepInputs]) -> Tensor:
        """Run the same steps of every member. Returns costs and metrics with shape (model_count, step_count, 2)."""
        rows, *columns, step_indices = zip(*inputs, strict=True)
        stacked = StepInputs(torch.cat(rows, 1), *(torch.stack(column, 1) for column in columns), step_indices[0])  # type: ignore[call-arg]
        return self.run(stacked).reshape(len(rows[0]), 2, -1).permute(2, 0, 1)

    def _step(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        cost, metric = super()._step(*inputs)
        return cost, metric[:, None]  # its reduction gives a column, which would take a kernel to transpose

    def _run_uncompiled(self, *arguments: Any) -> Iterator[Tensor]:
        return (results.flatten(1) for results in super()._run_uncompiled(*arguments))

    def _find_binding(self, batch_size: int, eta: Tensor) -> Any:
        return super()._find_binding(batch_size, eta[:, 0])  # a trial step must not take a member's actual rate

    def _create_trial_inputs(self, batch_size: int) -> StepInputs:
        trials, count = super()._create_trial_inputs(batch_size), self.steps.model_count
        key, strength, eta = (column[:, None].repeat(1, count) for column in trials[1:4])
        return trials._replace(key=key, strength=strength, eta=eta)
