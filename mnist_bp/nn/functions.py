"""Backpropagation as one `torch.autograd.Function` per layer. Autograd only chains them.

Each `backward` receives the cost's gradient for the layer's output, and applies the equations of `mnist_bp.core`:

    BP1  δᴸ = ∇ₐC ⊙ f′(zᴸ)              CostFunction
    BP2  δˡ = (Wˡ⁺¹ᵀ δˡ⁺¹) ⊙ f′(zˡ)      LinearFunction for Wᵀδ, then an activation's Function for ⊙ f′(z)
    BP3  ∂C/∂bˡ = δˡ                    LinearFunction
    BP4  ∂C/∂Wˡ = δˡ aˡ⁻¹ᵀ              LinearFunction

The equations are ordinary tensor operations, so they can be differentiated again, batched by `vmap`, and traced.
"""

from typing import Any

import torch
from torch import Tensor

from mnist_bp.core import activations, convolution, equations, normalisation
from mnist_bp.core.activations import Activation, Elementwise
from mnist_bp.core.costs import Cost
from mnist_bp.core.windows import WindowGeometry, to_images, to_rows
from mnist_bp.nn.function_base import BackpropFunction
from mnist_bp.nn.implicit_gemm import FoldingWeight, create_patch_operand

#: One for each argument of `forward`; None where that argument needs no gradient.
Gradients = tuple[Tensor | None, ...]


class LinearFunction(BackpropFunction):
    """z = W a + b, with one sample in each row of `a`."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(a, weight)
        return equations.compute_weighted_input(a, weight, bias)

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> Gradients:
        a, weight = _cast_like(delta, *ctx.saved_tensors)
        needs_a, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            equations.bp2_carried_error(weight, delta) if needs_a else None,
            equations.bp4_weight_gradient(delta, a) if needs_weight else None,
            equations.bp3_bias_gradient(delta) if needs_bias else None,
        )


class ActivationFunction(BackpropFunction):
    """a = f(z), for any element-wise activation `f`."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, f: Elementwise) -> Tensor:
        a, ctx.f = f(z), f
        ctx.save_for_backward(z, a)
        return a

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        z, a = ctx.saved_tensors
        return equations.bp2_hidden_error(gradient, ctx.f, z, a), None


class CostFunction(BackpropFunction):
    """The mean `cost` of f(z) for constant targets `y`. `sample_weights` is None or has shape (m, 1)."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, y: Tensor, sample_weights: Tensor | None, cost: Cost, f: Activation) -> Tensor:
        ctx.cost, ctx.f = cost, f
        ctx.save_for_backward(z, y, sample_weights)
        return cost(f, z, y, sample_weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        if any(ctx.needs_input_grad[1:]):
            raise NotImplementedError("The cost has no gradient for its targets or class_weights: detach them")
        z, y, sample_weights = ctx.saved_tensors
        delta = equations.bp1_output_error(ctx.cost, ctx.f, z, y)
        return gradient * (delta if sample_weights is None else delta * sample_weights), None, None, None, None


class OutputActivationFunction(ActivationFunction):
    """a = f(z) in the output layer, where `f` may be softmax. Its backward is BP1 with the ∇ₐC of any loss."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        z, a = ctx.saved_tensors
        return ctx.f.chain(gradient, z, a), None


# The standard activations. Like torch's, each saves only one of z and a, so the other may be modified in place.

_RELU, _SIGMOID, _TANH = activations.ReLU(), activations.Sigmoid(), activations.Tanh()
_GELU, _SILU = activations.GELU(), activations.SiLU()
_UNUSED: Any = None


class ReLUFunction(BackpropFunction):
    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        a = _RELU(z)
        ctx.save_for_backward(a)
        return a

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (a,) = ctx.saved_tensors
        return (equations.bp2_hidden_error(gradient, _RELU, _UNUSED, a),)


class SigmoidFunction(BackpropFunction):
    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        a = _SIGMOID(z)
        ctx.save_for_backward(a)
        return a

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (a,) = ctx.saved_tensors
        return (equations.bp2_hidden_error(gradient, _SIGMOID, _UNUSED, a),)


class TanhFunction(BackpropFunction):
    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        a = _TANH(z)
        ctx.save_for_backward(a)
        return a

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (a,) = ctx.saved_tensors
        return (equations.bp2_hidden_error(gradient, _TANH, _UNUSED, a),)


class LeakyReLUFunction(BackpropFunction):
    @staticmethod
    def forward(ctx: Any, z: Tensor, negative_slope: float) -> Tensor:
        ctx.f = activations.LeakyReLU(negative_slope)
        ctx.save_for_backward(z)
        return ctx.f(z)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (z,) = ctx.saved_tensors
        return equations.bp2_hidden_error(gradient, ctx.f, z, _UNUSED), None


class GELUFunction(BackpropFunction):
    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        ctx.save_for_backward(z)
        return _GELU(z)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (z,) = ctx.saved_tensors
        return (equations.bp2_hidden_error(gradient, _GELU, z, _UNUSED),)


class SiLUFunction(BackpropFunction):
    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        ctx.save_for_backward(z)
        return _SILU(z)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (z,) = ctx.saved_tensors
        return (equations.bp2_hidden_error(gradient, _SILU, z, _SILU(z)),)


class DropoutFunction(BackpropFunction):
    """Multiplies `a` by a constant `mask`, and so its error by the same mask."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(mask)
        return a * mask

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (mask,) = ctx.saved_tensors
        return gradient * mask, None


class Conv2dFunction(BackpropFunction):
    """`LinearFunction` on the patches of images (m, channels, height, width), with one filter in each row of W."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor | None, geometry: WindowGeometry) -> Tensor:
        ctx.geometry = geometry
        ctx.save_for_backward(images, weight)
        patches = create_patch_operand(images, geometry)
        z = equations.compute_weighted_input(patches, convolution.flatten_filters(weight), bias)
        return _match_memory_format(to_images(z, geometry.count_windows(images.shape[2:])), images)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (images, weight), geometry, delta = ctx.saved_tensors, ctx.geometry, to_rows(gradient)
        needs_images, needs_weight, needs_bias, _ = ctx.needs_input_grad
        image_gradient = weight_gradient = None
        if needs_images:
            w: Any = FoldingWeight(convolution.flatten_filters(weight).to(delta.dtype), images.shape, geometry)
            image_gradient = equations.bp2_carried_error(w, delta)
        if needs_weight:
            patches = create_patch_operand(images.to(delta.dtype), geometry)
            weight_gradient = convolution.unflatten_filters(equations.bp4_weight_gradient(delta, patches), geometry)
        return image_gradient, weight_gradient, equations.bp3_bias_gradient(delta) if needs_bias else None, None


class MaxPool2dFunction(BackpropFunction):
    @staticmethod
    def forward(ctx: Any, images: Tensor, geometry: WindowGeometry) -> Tensor:
        ctx.geometry = geometry
        ctx.save_for_backward(images)
        return _match_memory_format(convolution.pool_maximum(images, geometry), images)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (images,), geometry = ctx.saved_tensors, ctx.geometry
        maxima = convolution.pool_maximum(images, geometry)  # recomputed, since the output may be modified in place
        return convolution.route_error_to_maximum(gradient, images, maxima, geometry), None


class AvgPool2dFunction(BackpropFunction):
    @staticmethod
    def forward(ctx: Any, images: Tensor, geometry: WindowGeometry) -> Tensor:
        ctx.image_shape, ctx.geometry = images.shape, geometry
        return _match_memory_format(convolution.pool_mean(images, geometry), images)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return convolution.spread_error_evenly(gradient, ctx.image_shape, ctx.geometry), None


class BatchNormFunction(BackpropFunction):
    """y = γ x̂ + β for each channel of x (m, channels, ...), with the arguments of `torch.nn.functional.batch_norm`.

    In training it standardises by the batch's moments, and updates the running averages in place if there are any.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        running_mean: Tensor | None,
        running_variance: Tensor | None,
        gain: Tensor | None,
        shift: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        ctx.training, ctx.eps = training, eps
        ctx.save_for_backward(x, gain, *(() if training else (running_mean, running_variance)))
        rows = _to_full_precision(to_rows(x))
        if training:
            normalisation.check_batch_row_count(len(rows))
            mean, variance = normalisation.compute_moments(rows, (0,))
            estimates = normalisation.estimate_population_moments(mean, variance, len(rows))
            for average, estimate in zip((running_mean, running_variance), estimates, strict=True):
                if average is not None:
                    normalisation.update_running_average(average, estimate, momentum)
        else:
            assert running_mean is not None and running_variance is not None
            mean, variance = running_mean, running_variance
        y = normalisation.scale_and_shift(normalisation.standardise(rows, mean, variance, eps), gain, shift)
        return _match_memory_format(to_images(y.to(x.dtype), x.shape[2:]), x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        x, gain, *running_moments = ctx.saved_tensors
        rows, g = _to_full_precision(to_rows(x)), _to_full_precision(to_rows(gradient))
        mean, variance = normalisation.compute_moments(rows, (0,)) if ctx.training else running_moments
        if ctx.training:
            error = normalisation.compute_standardisation_error(g, rows, (0,), ctx.eps)
        else:
            error = g * normalisation.compute_inverse_deviation(variance, ctx.eps)
        x_gradient = to_images((error if gain is None else gain * error).to(x.dtype), x.shape[2:])
        needs_gain, needs_shift = ctx.needs_input_grad[3:5]
        x_hat = normalisation.standardise(rows, mean, variance, ctx.eps)
        gain_gradient = normalisation.compute_gain_gradient(g, x_hat) if needs_gain else None
        shift_gradient = equations.bp3_bias_gradient(g) if needs_shift else None
        return x_gradient, None, None, gain_gradient, shift_gradient, None, None, None


class LayerNormFunction(BackpropFunction):
    """y = γ x̂ + β for x of shape (m, positions, channels), with each sample's own moments and γ and β per channel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor | None, shift: Tensor | None, eps: float) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(x, gain)
        samples = _to_full_precision(x)
        x_hat = normalisation.standardise(samples, *normalisation.compute_moments(samples, (1, 2)), eps)
        return normalisation.scale_and_shift(x_hat, gain, shift).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        x, gain = ctx.saved_tensors
        samples, g = _to_full_precision(x), _to_full_precision(gradient)
        x_hat = normalisation.standardise(samples, *normalisation.compute_moments(samples, (1, 2)), ctx.eps)
        _, needs_gain, needs_shift, _ = ctx.needs_input_grad
        return (
            normalisation.compute_standardisation_error(g if gain is None else gain * g, samples, (1, 2), ctx.eps),
            normalisation.compute_gain_gradient(g.flatten(0, 1), x_hat.flatten(0, 1)) if needs_gain else None,
            equations.bp3_bias_gradient(g.flatten(0, 1)) if needs_shift else None,
            None,
        )


def _cast_like(delta: Tensor, a: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat the casts that autocast made in the forward pass, since autograd runs `backward` outside autocast."""
    return (a, weight) if a.dtype == weight.dtype == delta.dtype else (a.to(delta.dtype), weight.to(delta.dtype))


def _to_full_precision(x: Tensor) -> Tensor:
    """Convert a 16-bit tensor to float32, in which moments are accurate."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _match_memory_format(output: Tensor, x: Tensor) -> Tensor:
    """Return a channels-last `output` as it is if `x` is channels-last too, and otherwise contiguous, as torch does."""
    is_channels_last = x.ndim == 4 and x.stride(1) == 1 and x.stride(3) == x.shape[1] and x.shape[2:] != (1, 1)
    # Autograd forbids in-place operations on a view that a Function returns. A detached tensor is not a view.
    return (output if is_channels_last else output.contiguous()).detach()
