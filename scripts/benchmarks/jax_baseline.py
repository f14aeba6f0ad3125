"""The JAX baselines: `jit` with donated buffers, for one step or a `scan`, optionally vectorised over models."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

from benchmarks.workload import IMAGE_SIDE, Array, TrainFunction, Workload, compute_kept_pixels
from mnist_bp.core.convolution import Convolution, GlobalAveragePooling, MaxPooling, Pooling, Unflatten
from mnist_bp.core.layers import Activate, Dense, Shortcut
from mnist_bp.core.normalisation import EPSILON, BatchNorm

_ACTIVATIONS = {"relu": jax.nn.relu, "sigmoid": jax.nn.sigmoid, "tanh": jnp.tanh, "softmax": jax.nn.softmax}
_RUNNING_AVERAGE_MOMENTUM = 0.1

#: By layer name and parameter name.
Tensors = dict[tuple[str, str], Any]


class State(NamedTuple):
    parameters: Tensors
    velocities: Tensors
    running_statistics: Tensors
    key: Any


def _build_state(workload: Workload) -> State:
    stack, state = workload.settings.topology.stack, State({}, {}, {}, jax.random.PRNGKey(0))
    for layer_name, arrays in workload.get_parameters().items():
        for name, array in arrays.items():
            is_running = stack[layer_name].parameters()[name].running
            (state.running_statistics if is_running else state.parameters)[layer_name, name] = array
    if workload.settings.momentum:
        state.velocities.update({name: np.zeros_like(array) for name, array in state.parameters.items()})
    return state


def _compute_logits(workload: Workload, parameters: Tensors, images: Any) -> tuple[Any, Tensors]:
    """Return the logits, and the batch statistics of each batch normalisation. Channels are last."""
    settings, dense_index = workload.settings, 0
    statistics: Tensors = {}
    dtype = jnp.bfloat16 if settings.precision == "bf16" else jnp.float32
    x = images = images.astype(dtype)
    convolution_inputs = []
    for name, layer in settings.topology.stack.items():
        if isinstance(layer, Unflatten):
            x = x.reshape(-1, *layer.outputs)
        elif isinstance(layer, Convolution):
            side, stride, padding = layer.windows.kernel_size, layer.windows.stride, layer.windows.padding
            kernel = parameters[name, "weight"].reshape(side, side, layer.units, -1).astype(dtype)
            convolution_inputs.append(x)
            layout = "NHWC", "HWIO", "NHWC"
            x = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, [(padding,) * 2] * 2, dimension_numbers=layout)
        elif isinstance(layer, Dense):
            x = workload.get_layer_input(dense_index, images, x.reshape(len(x), -1), jnp.concatenate)
            x, dense_index = x @ parameters[name, "weight"].astype(dtype), dense_index + 1
        elif isinstance(layer, Pooling):  # by reshaping, which is faster than `reduce_window`
            (height, width, _), side = layer.outputs, layer.windows.kernel_size
            windows = x[:, : height * side, : width * side].reshape(-1, height, side, width, side, layer.units)
            x = windows.max((2, 4)) if isinstance(layer, MaxPooling) else windows.mean((2, 4))
        elif isinstance(layer, GlobalAveragePooling):
            x = x.mean((1, 2))
        elif isinstance(layer, Shortcut):
            x = x + convolution_inputs[-2]
        elif isinstance(layer, BatchNorm):
            x, axes = x.astype(jnp.float32), tuple(range(x.ndim - 1))
            mean = x.mean(axes)
            variance = jnp.maximum((x * x).mean(axes) - mean * mean, 0)  # in one pass, as in Flax
            statistics |= {(name, "mean"): mean, (name, "variance"): variance}
            scale = parameters[name, "gain"] * jax.lax.rsqrt(variance + EPSILON)
            x = ((x - mean) * scale + parameters[name, "shift"]).astype(dtype)
        elif isinstance(layer, Activate):
            x = _ACTIVATIONS[settings.hidden](x)
        if isinstance(layer, Dense) and (name, "bias") in parameters:
            x += parameters[name, "bias"].astype(dtype)
    return x.astype(jnp.float32), statistics


def _compute_cost(workload: Workload, parameters: Tensors, x: Any, y: Any) -> tuple[Any, Tensors]:
    settings, (z, statistics) = workload.settings, _compute_logits(workload, parameters, x)
    if settings.label_smoothing:
        y = y * (1 - settings.label_smoothing) + settings.label_smoothing / y.shape[1]
    if settings.cost == "quadratic":
        terms = (_ACTIVATIONS[settings.output](z) - y) ** 2 / 2
    else:
        terms = -y * jax.nn.log_softmax(z) if settings.output == "softmax" else jax.nn.softplus(z) - y * z
    return terms.sum() / len(x), statistics


def distort_images(workload: Workload, key: Any, x: Any) -> Any:
    """Apply the same kind of distortion as `autograd_baseline.RandomDistortion`."""
    (blur, base_grid, affine_ranges), m, side = workload.get_distortion_constants(), len(x), IMAGE_SIDE
    settings, (noise_key, affine_key, flip_key, erase_key) = workload.settings, jax.random.split(key, 4)
    angle, zoom_x, zoom_y, shear, shift_x, shift_y = jax.random.uniform(affine_key, (6, m), minval=-1) * affine_ranges
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    theta = jnp.stack([cos + zoom_x, shear - sin, shift_x, sin, cos + zoom_y, shift_y], 1).reshape(m, 2, 3)
    if settings.flip:
        theta = theta.at[:, 0].multiply(jax.random.rademacher(flip_key, (m, 1)))
    grid = theta @ base_grid
    if settings.elastic:
        noise = jax.random.uniform(noise_key, (m, 2, side, side), minval=-1)
        grid += workload.elastic_scale * jnp.einsum("ik,mckl,jl->mcij", blur, noise, blur).reshape(m, 2, -1)
    resample = jax.vmap(lambda image, xy: map_coordinates(image, [xy[1], xy[0]], order=1, mode="nearest"))
    x = resample(x.reshape(m, side, side), (grid + 1) * ((side - 1) / 2))
    if settings.erase:
        x *= compute_kept_pixels(jax.random.uniform(erase_key, (4, m, 1)), base_grid, settings.erase)
    return x


def _run_step(workload: Workload, state: State, inputs: tuple[Any, Any, Any]) -> tuple[State, Any]:
    settings, (x, y, eta) = workload.settings, inputs
    compute_gradients = jax.value_and_grad(partial(_compute_cost, workload), has_aux=True)
    (cost, statistics), gradients = compute_gradients(state.parameters, x, y)
    parameters, velocities = {}, {}
    for name, w in state.parameters.items():
        direction = gradients[name]
        if name[1] == "weight":
            if settings.l2:
                direction += workload.l2_coefficient * w
            if settings.weight_decay:
                w *= 1 - eta * settings.weight_decay
        if settings.momentum:
            velocities[name] = velocity = settings.momentum * state.velocities[name] + direction
            direction = direction + settings.momentum * velocity if settings.nesterov else velocity
        parameters[name] = w - eta * direction
    running = {
        name: average + _RUNNING_AVERAGE_MOMENTUM * (statistics[name] - average)
        for name, average in state.running_statistics.items()
    }
    return State(parameters, velocities, running, state.key), cost


def _load_samples(workload: Workload, state: State, data: tuple[Any, Any], indices: Any) -> tuple[State, Any, Any]:
    """Return the state with its next random key, and the augmented inputs and the targets at `indices`."""
    settings = workload.settings
    x, y = (array.at[indices].get(mode="promise_in_bounds") for array in data)
    if settings.is_random:
        key, distortion_key, dropout_key = jax.random.split(state.key, 3)
        state = state._replace(key=key)
    if settings.distorts:
        x = distort_images(workload, distortion_key, x.reshape(-1, x.shape[-1])).reshape(x.shape)
    if settings.input_dropout:
        keep_probability = 1 - settings.input_dropout
        x *= jax.random.bernoulli(dropout_key, keep_probability, x.shape) / keep_probability
    return state, x, y


def _run_blocks(workload: Workload, state: State, data: tuple[Any, Any], indices: Any, etas: Any) -> tuple[State, Any]:
    """Scan over `indices` of shape (block_count, block_size, batch_size). Return the state and each step's cost.

    A block's samples are gathered and augmented at once, and its steps are unrolled.
    """

    def run_block(state: State, inputs: tuple[Any, Any]) -> tuple[State, Any]:
        block_indices, block_etas = inputs
        state, x, y = _load_samples(workload, state, data, block_indices)
        return jax.lax.scan(partial(_run_step, workload), state, (x, y, block_etas), unroll=True)

    return jax.lax.scan(run_block, state, (indices, etas))


def _get_first_weights(workload: Workload, state: State) -> Any:
    names = ((name, "weight") for name in workload.settings.topology.stack)
    return next(state.parameters[name] for name in names if name in state.parameters)


def build_training_loop(workload: Workload) -> TrainFunction:
    """The CPU baseline, with a constant learning rate."""
    state, data = jax.device_put((_build_state(workload), (workload.x, workload.y)))

    @partial(jax.jit, donate_argnums=0)
    def run_steps(state: State, data: Any, indices: Any) -> State:
        etas = jnp.full((len(indices), 1), workload.settings.eta)
        return _run_blocks(workload, state, data, indices[:, None], etas)[0]

    @partial(jax.jit, donate_argnums=0)
    def run_one_step(state: State, data: Any, indices: Any) -> State:
        state, x, y = _load_samples(workload, state, data, indices)
        return _run_step(workload, state, (x, y, workload.settings.eta))[0]

    def train(indices: Array) -> Any:
        nonlocal state
        if workload.settings.topology.is_perceptron:
            state = run_steps(state, data, indices)
        else:  # on the CPU, XLA's convolutions are 30 times slower inside a scan, even an unrolled scan of one step
            for step_indices in indices:
                state = run_one_step(state, data, step_indices)
        return _get_first_weights(workload, jax.block_until_ready(state))

    return train


class UnrolledScan:
    """The GPU baseline. With `model_count`, `jax.vmap` trains that many models at once on the same samples."""

    def __init__(self, workload: Workload, block_size: int, model_count: int | None = None) -> None:
        self._workload, self._block_size = workload, block_size
        self._matmul_precision = "highest" if workload.settings.precision == "float32" else None  # excludes TF32
        state = _build_state(workload)
        run_blocks: Callable[..., Any] = partial(_run_blocks, workload)
        if model_count:
            state = jax.tree.map(lambda array: np.stack([array] * model_count), state)
            state = state._replace(key=jax.random.split(state.key[0], model_count))
            run_blocks = jax.vmap(run_blocks, (0, None, None, None))
        self._state, self._data = jax.device_put((state, (workload.x, workload.y)))
        self._run_blocks = jax.jit(run_blocks, donate_argnums=0)

    def train(self, indices: Array, etas: Array) -> float:
        indices, etas = indices.reshape(-1, self._block_size, indices.shape[1]), etas.reshape(-1, self._block_size)
        with jax.default_matmul_precision(self._matmul_precision):
            self._state, costs = self._run_blocks(self._state, self._data, indices, etas)
        return float(np.asarray(costs)[..., -1, :].mean())

    def get_first_weights(self) -> Any:
        return _get_first_weights(self._workload, self._state)


def build_classifier(workload: Workload, images: Array) -> Callable[[], Any]:
    parameters = jax.device_put(_build_state(workload).parameters)
    batches = jax.device_put(np.split(images, len(images) // workload.inference_batch_size))
    classify = jax.jit(lambda parameters, x: _compute_logits(workload, parameters, x)[0].argmax(1))
    return lambda: jax.block_until_ready([classify(parameters, batch) for batch in batches])
