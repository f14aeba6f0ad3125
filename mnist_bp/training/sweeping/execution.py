"""Running a sweep: checking every configuration, skipping finished runs, and dividing the rest among processes."""

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from math import ceil
from typing import Any, NamedTuple

from tqdm import tqdm

from mnist_bp.config.recipes import create_settings
from mnist_bp.config.settings import USER_OBJECT_ARGUMENTS, Settings
from mnist_bp.errors import InputError
from mnist_bp.support.notices import are_notices_enabled, notify
from mnist_bp.support.processes import get_worker_count
from mnist_bp.training.devices import TorchrunLaunch, resolve_devices
from mnist_bp.training.preparation import Run
from mnist_bp.training.reuse import get_program_key, get_split_key
from mnist_bp.training.sweeping.runner import RunKey, RunRecord, SweepRunner
from mnist_bp.training.sweeping.workers import Environment, train_in_parallel

MAX_WORKER_COUNT = 1000
_WORKER_BYTES = 800_000_000  # torch, Lightning and MNIST
# Limits of a stack: its runs, its forward multiply-adds in a step, and its runs' copies of the validation set.
_MAX_STACK_SIZE, _MAX_STACK_MULTIPLY_ADDS, _MAX_STACK_BYTES = 128, 2 * 10**9, 1 << 30
_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {desc}, {remaining} left"
_TORCHRUN_VARIABLES = ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


class _Workload(NamedTuple):
    """What scheduling needs to know of a configuration's runs."""

    multiply_adds: int
    program_key: str
    max_stack_size: int

    @classmethod
    def from_run(cls, run: Run) -> "_Workload":
        settings, validation = run.settings, run.dataset.validation
        per_step = settings.batch_size * settings.topology.multiply_adds
        is_stackable = settings.gpus and settings.engine == "fused"
        has_user_code = any(getattr(settings, name) for name in USER_OBJECT_ARGUMENTS)
        size = min(_MAX_STACK_SIZE, _MAX_STACK_MULTIPLY_ADDS // per_step)
        size = min(size, _MAX_STACK_BYTES // validation.images.nbytes) if validation else size
        if not is_stackable or has_user_code or settings.dashboards or settings.clip_norm or settings.start_from:
            size = 1
        return cls(per_step * settings.count_steps(len(run.dataset.train)), get_program_key(settings), max(size, 1))


class SweepExecution:
    """The constructor raises InputError for any configuration that `fit` would refuse."""

    def __init__(self, runner: SweepRunner, seeds: Sequence[int], worker_count: int | None) -> None:
        if worker_count is not None and not (isinstance(worker_count, int) and 1 <= worker_count <= MAX_WORKER_COUNT):
            raise InputError(f"`workers` must be an integer from 1 to {MAX_WORKER_COUNT}, not {worker_count!r}")
        options = runner.configurations[0].options
        if options.get("processes", 1) != 1:
            raise InputError("each run of a sweep trains in one process: give `workers` in place of `processes`")
        self._runner, self._seeds, self._worker_count = runner, seeds, worker_count
        self._launch = TorchrunLaunch.detect()
        self._gpu_count = resolve_devices(create_settings({"gpus": options.get("gpus")})).gpus
        runner.device_options["gpus"] = min(self._gpu_count, 1)
        #: Of each configuration, with the first seed.
        self.settings: list[Settings] = []
        self._records: dict[RunKey, RunRecord] = {}
        self._workloads, descriptions = [], []
        runner.cache.shows_data_notices = are_notices_enabled()
        for index in range(len(runner.configurations)):
            run = runner.resolve(RunKey(index, seeds[0]))
            self.settings.append(run.settings)
            self._workloads.append(_Workload.from_run(run))
            descriptions.append(run.dataset.description)
        runner.cache.shows_data_notices = False
        for description in dict.fromkeys(descriptions):
            notify(description)

    def read_records(self) -> None:
        """Read the runs in the runner's directory. Raises InputError for a run with other settings or data."""
        keys = [RunKey(index, seed) for seed in self._seeds for index in range(len(self.settings))]
        self._records = {key: record for key in keys if (record := self._runner.read_record(key))}

    def run(self, indices: Sequence[int] | None = None) -> dict[RunKey, RunRecord]:
        """Train the configurations at `indices`, by default all. Return the record of every finished run of any."""
        indices, records = range(len(self.settings)) if indices is None else indices, self._records
        # The longest runs are first, so that processes finish together. Runs that share a program are adjacent.
        keys = [RunKey(index, seed) for seed in self._seeds for index in indices]
        keys.sort(key=lambda key: self._workloads[key.configuration_index], reverse=True)
        if self._launch:
            keys = keys[self._launch.rank :: self._launch.node_count * self._launch.local_process_count]
        if pending_keys := [key for key in keys if not (key in records and records[key].result)]:
            self._train(pending_keys, len(keys))
        else:
            notify(f"Finished already: {len(keys):,} of {len(keys):,} runs.")
        return {key: record for part in gather_from_ranks(records) for key, record in part.items() if record.result}

    def _train(self, keys: list[RunKey], total_count: int) -> None:
        environments, trains_locally = self._plan_processes(len(keys))
        process_count, finished_count = len(environments) + trains_locally, total_count - len(keys)
        stacks, lock = self._create_stacks(keys, process_count), threading.Lock()
        parallel_count = min(len(keys), process_count * max(map(len, stacks)))
        notify(f"Runs to do: {len(keys):,} of {total_count:,}, {parallel_count} at a time.")

        def count_work(keys: Sequence[RunKey]) -> int:
            return sum(self._workloads[key.configuration_index].multiply_adds for key in keys)

        def record_runs(keys: Sequence[RunKey], records: list[RunRecord]) -> None:
            nonlocal finished_count
            with lock:
                self._records |= zip(keys, records, strict=True)
                finished_count += len(keys)
                bar.set_description_str(f"{finished_count:,}/{total_count:,} runs", refresh=False)
                bar.update(count_work(keys))

        with tqdm(
            desc=f"{finished_count:,}/{total_count:,} runs",
            total=count_work(keys),
            bar_format=_BAR_FORMAT,
            smoothing=0,
            mininterval=0.1 if sys.stderr.isatty() else 5,  # a log file keeps every refresh
            miniters=1,
            disable=not are_notices_enabled(),
        ) as bar:
            train_in_parallel(self._runner, stacks, environments, trains_locally, record_runs)

    def _create_stacks(self, keys: list[RunKey], process_count: int) -> list[list[RunKey]]:
        """Group the runs that have the same program, data and remaining steps, and so can share a GPU's kernels."""
        groups: dict[object, list[RunKey]] = defaultdict(list)
        for key in keys:
            settings, record = self.settings[key.configuration_index], self._records.get(key)
            steps = settings.eval_every, record and record.step_count
            groups[self._workloads[key.configuration_index], get_split_key(settings, key.seed), steps].append(key)
        stacks = []
        for group in groups.values():
            max_size = self._workloads[group[0].configuration_index].max_stack_size
            count = min(len(group), max(ceil(len(group) / max_size), ceil(process_count / len(groups))))
            stacks += [group[index::count] for index in range(count)]
        return stacks

    def _plan_processes(self, run_count: int) -> tuple[list[Environment], bool]:
        """Return each worker's environment, and whether this process trains too. Sets the runs' thread count."""
        gpu_count, thread_count, options = self._gpu_count, self.settings[0].threads, self._runner.device_options
        core_count = get_worker_count(1)
        if self._launch:
            environment: Environment = dict.fromkeys(_TORCHRUN_VARIABLES)
            if gpu_count:
                environment |= _select_gpu(int(os.environ["LOCAL_RANK"]) % gpu_count)
            options["threads"] = thread_count or max(1, core_count // self._launch.local_process_count)
            return [environment], False
        if gpu_count:
            process_count = min(run_count, self._worker_count or gpu_count)
            return [_select_gpu(index % gpu_count) for index in range(1, process_count)], True
        default_count = max(1, min(core_count // (thread_count or 1), get_worker_count(_WORKER_BYTES)))
        process_count = min(run_count, self._worker_count or default_count)
        options["threads"] = thread_count or max(1, min(core_count, self._worker_count or core_count) // process_count)
        return [{} for _ in range(1, process_count)], True


def _select_gpu(index: int) -> Environment:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[index] if visible else str(index)}


def gather_from_ranks[T](value: T) -> list[T]:
    """Return the `value` of each process that torchrun started, or without torchrun only this one's."""
    if not TorchrunLaunch.detect():
        return [value]
    from torch import distributed

    if not distributed.is_initialized():
        distributed.init_process_group("gloo", timeout=timedelta(days=30))  # a rank waits for the others' runs
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values
