"""Run tensor functions through the CPU backend directly, without verification or a fallback."""

import random

from mnist_bp.compiler.cpu import planning
from mnist_bp.compiler.cpu.memory import Arena
from mnist_bp.compiler.cpu.program import Program
from mnist_bp.compiler.tracing import trace_step


def compile_function(function, *inputs):
    return Program(trace_step(lambda *args: [function(*args)], inputs, []), Arena(), 1)


def compute_all(function, *values):
    """`function` returns a list. Each value is passed as state, so it has padded memory like a step's matrices."""
    arena, state = Arena(), [value.clone() for value in values]
    for tensor in state:
        arena.adopt_tensor(tensor)
    step_number = values[0].new_zeros(1)
    program = Program(trace_step(lambda _: function(*state), [step_number], state), arena, 1)
    for tensor, value in zip(state, values, strict=True):
        tensor.copy_(value)
    return [result[0] for result in program.run([step_number])], state


def compute(function, *values):
    (result,), _ = compute_all(lambda *args: [function(*args)], *values)
    return result.reshape(function(*values).shape)


def randomize_plans(monkeypatch, seed):
    rng = random.Random(seed)

    def choose_random_kernel(spec, density, split_axis, partition_count):
        kernels = [kernel for _, kernel in planning._generate_candidates(spec, density, split_axis, partition_count)]
        sparse = [kernel for kernel in kernels if kernel.sparse]
        return rng.random() * 1e6, rng.choice(sparse if sparse and rng.random() < 0.7 else kernels)

    choose_random_kernel.cache_clear = planning.choose_kernel.cache_clear
    monkeypatch.setattr(planning, "choose_kernel", choose_random_kernel)
    monkeypatch.setattr(planning, "choose_thread_count", lambda cycles, threads: threads)


def swap(x, y):
    """A step that reads a value after overwriting its tensor."""
    old = x.clone()
    x.copy_(y + x.T)
    y.copy_(old)
    return [old @ x]
