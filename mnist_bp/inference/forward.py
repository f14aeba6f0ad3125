"""Batched inference: compiled kernels on the CPU, and torch's kernels for a few images or on a GPU."""

import os
import threading
from contextlib import suppress
from functools import partial
from math import ceil
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from mnist_bp.compiler.cpu.memory import Arena
from mnist_bp.compiler.graph import CompileError
from mnist_bp.compiler.tracing import TracedGraph
from mnist_bp.compiler.verification import compile_program
from mnist_bp.core import sweeps
from mnist_bp.core.topology import Topology
from mnist_bp.errors import InputError
from mnist_bp.inference.cropping import crop_inputs, crop_topology
from mnist_bp.nn.network import Network

if TYPE_CHECKING:
    from mnist_bp.compiler.cpu.program import Program

MIN_COMPILED_IMAGE_COUNT = 512  # for fewer images, compiling and copying the weights costs more than it saves
_COMPILED_BATCH_SIZE, _TORCH_BATCH_SIZE, _MODULE_BATCH_SIZE = 240, 2048, 512
_CHECKED_BATCH_SIZE = 120  # a program that checks the range reads each batch twice, so it should fit the L2 cache
#: On a GPU the batch size follows the work per image, which bounds the memory of a convolution's patches.
_GPU_BATCH_MULTIPLY_ADDS, _MAX_GPU_BATCH_SIZE = 10**10, 65536
#: The work from which a network on the CPU is copied to a GPU, by whether CUDA is initialised (which takes seconds).
_MIN_GPU_MULTIPLY_ADDS = {True: 10**10, False: 10**12}

if hasattr(os, "register_at_fork"):
    # A forked process lacks the threads of torch's pool, and would deadlock waiting for them.
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


class Inference:
    """A network on a GPU runs there. One on the CPU uses a GPU for a large call, unless `threads` is given."""

    def __init__(self, topology: Topology, threads: int | None = None, compiled: bool = True) -> None:
        self.topology, self._threads, self._compiled = topology, threads, compiled
        self._cropped = crop_topology(topology)
        #: By image dtype, or by `max_value` for a program that checks the range. None if compilation failed.
        self._programs: dict[torch.dtype | float, Program | None] = {}
        #: The programs' own copy of the parameters.
        self._parameter_copies: dict[str, dict[str, Tensor]] = {}
        self._arena, self._lock = Arena(), threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Topology, int | None, bool]]:
        return Inference, (self.topology, self._threads, self._compiled)

    @torch.no_grad()
    def compute_logits(self, network: Network, images: Tensor) -> Tensor:
        """Return CPU logits of shape (image_count, class_count) for uint8 or float `images`, without gradients."""
        images, parameters = network.reorder_pixels(images).contiguous(), network.get_tensors()
        weight = network.weights[0]
        if weight.is_cpu and self._should_use_gpu(len(images)):
            with suppress(RuntimeError):  # the GPU is out of memory, or torch has no kernels for it
                return self._run_with_torch(parameters, images, torch.device("cuda"), weight.dtype)
        if results := self._run_compiled(network, images):
            return results[0][: len(images)]
        return self._run_with_torch(parameters, images, weight.device, weight.dtype)

    @torch.no_grad()
    def compute_logits_if_in_range(self, network: Network, images: Tensor, max_value: float) -> Tensor | None:
        """Return the logits if a compiled program can run, and finds all values within 0 to `max_value`. Else None.

        The program tests each batch while it is in the cache, which saves a pass over `images`.
        """
        if self.topology.pixels or self._should_use_gpu(len(images)):
            return None
        results = self._run_compiled(network, images, max_value)
        return results[0][: len(images)] if results and not results[1].numpy().any() else None

    def _run_compiled(self, network: Network, images: Tensor, max_value: float | None = None) -> list[Tensor]:
        """Return the program's results with the last batch padded, or [] if no program applies."""
        weight = network.weights[0]
        if (
            self._compiled
            and len(images) >= MIN_COMPILED_IMAGE_COUNT
            and weight.is_cpu
            and weight.dtype == torch.float32
        ):
            with self._lock:
                if program := self._prepare_program(network.get_tensors(), images, max_value):
                    return _run_program(program, images, _get_batch_size(max_value))
        return []

    def _should_use_gpu(self, image_count: int) -> bool:
        is_large = image_count * self.topology.multiply_adds >= _MIN_GPU_MULTIPLY_ADDS[torch.cuda.is_initialized()]
        return self._compiled and self._threads is None and is_large and torch.cuda.is_available()

    def _run_with_torch(
        self, parameters: sweeps.Tensors, images: Tensor, device: torch.device, dtype: torch.dtype
    ) -> Tensor:
        gpu_batch_size = min(ceil(_GPU_BATCH_MULTIPLY_ADDS / self.topology.multiply_adds), _MAX_GPU_BATCH_SIZE)
        batches = images.split(gpu_batch_size if device.type == "cuda" else _TORCH_BATCH_SIZE)
        parameters = {
            layer: {name: x.to(device) for name, x in tensors.items()} for layer, tensors in parameters.items()
        }
        return torch.cat(
            [self._forward(parameters, sweeps.normalise_uint8(batch.to(device)).to(dtype)) for batch in batches]
        ).cpu()

    def _forward(self, parameters: sweeps.Tensors, x: Tensor) -> Tensor:
        x = crop_inputs(x, self.topology, self._cropped)
        return sweeps.forward(self._cropped, *sweeps.bind_layer_inputs(self._cropped, parameters, x)).logits

    def _prepare_program(self, parameters: sweeps.Tensors, images: Tensor, max_value: float | None) -> "Program | None":
        for layer, tensors in parameters.items():
            copies = self._parameter_copies.setdefault(layer, {})
            for name, tensor in tensors.items():
                if name in copies:
                    np.copyto(copies[name].numpy(), tensor.detach().numpy())
                else:
                    copies[name] = tensor.detach()
                    self._arena.adopt_tensor(copies[name])
        if (key := max_value or images.dtype) not in self._programs:
            self._programs[key] = None
            sample = images[:MIN_COMPILED_IMAGE_COUNT]
            with suppress(CompileError):  # torch computes the same logits, more slowly
                self._programs[key] = self._compile(
                    sample.nan_to_num().clamp(0, 1) if max_value else sample.clone(), max_value
                )
        return self._programs[key]

    def _compile(self, images: Tensor, max_value: float | None) -> "Program":
        def step(rows: Tensor) -> list[Tensor]:
            x = sweeps.normalise_uint8(images.index_select(0, rows))
            return [self._forward(self._parameter_copies, x), *([_sum_excess(x, max_value)] if max_value else [])]

        def build_program(traced: TracedGraph) -> "Program":
            from mnist_bp.compiler.cpu.program import Program  # imported lazily, because LLVM loads slowly

            return Program(traced, self._arena, self._threads or torch.get_num_threads())

        trial_rows = torch.arange(3 * _get_batch_size(max_value), dtype=torch.int32).reshape(3, -1) % len(images)
        state = [tensor for tensors in self._parameter_copies.values() for tensor in tensors.values()]
        return compile_program(step, [trial_rows], state, build_program, "float32")


@torch.no_grad()
def run_module(module: nn.Module, rows: Tensor, sample_shape: tuple[int, ...]) -> Tensor:
    """Return the n x k float32 CPU outputs of any `module`, run eagerly in evaluation mode on uint8 or float `rows`."""
    like = next((tensor for tensor in module.parameters() if tensor.is_floating_point()), torch.empty(0))
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        outputs = []
        for batch in rows.split(_MODULE_BATCH_SIZE):
            # A copy, since a module may change its input in place.
            x = sweeps.normalise_uint8(batch.to(like.device)).to(like.dtype, copy=True)
            output = module(x.view(len(batch), *sample_shape))
            if not isinstance(output, Tensor):
                raise InputError(f"{type(module).__name__} must return one tensor, not {type(output).__name__}")
            # `squeeze()` drops the batch axis of one sample.
            outputs.append((output.reshape(len(batch), -1) if len(batch) else output[:, None].flatten(1)).float().cpu())
        return torch.cat(outputs)
    finally:
        for each, is_training in modes.items():
            each.training = is_training


def _sum_excess(x: Tensor, max_value: float) -> Tensor:
    """Return a column that is all 0 if and only if `x` is within 0 to `max_value`."""
    # Adding blocks of columns element by element is faster than one reduction, and keeps each row on its thread.
    column_count = x.shape[1]
    width = min(column_count, 16 * ceil(column_count / 200))
    blocks = (x.narrow(1, min(start, column_count - width), width) for start in range(0, column_count, width))
    first, *others = ((block * (block - max_value)).relu() for block in blocks)
    return sum(others, first).sum(1, keepdim=True)


def _get_batch_size(max_value: float | None) -> int:
    return _CHECKED_BATCH_SIZE if max_value else _COMPILED_BATCH_SIZE


def _run_program(program: "Program", images: Tensor, batch_size: int) -> list[Tensor]:
    image_count = len(images)
    # The last batch is padded with distinct images, because the program measures the sparsity of its latest batch.
    rows = np.arange(ceil(image_count / batch_size) * batch_size, dtype=np.int32) % image_count
    with program.replace_source(images):
        results = program.run([torch.from_numpy(rows.reshape(-1, batch_size))])
    return [result.flatten(0, 1) for result in results]
