"""Single layers in the style of CS231n: each forward returns a cache, and its backward takes it.

mnist-bp check --backprop cs231n.py
"""

import numpy as np


def affine_forward(x, w, b):
    return x.reshape(len(x), -1) @ w + b, (x, w)


def affine_backward(dout, cache):
    x, w = cache
    dx = (dout @ w.T).reshape(x.shape)
    dw = x.reshape(len(x), -1).T @ dout
    return dx, dw, dout.sum(axis=0)


def relu_forward(x):
    return np.maximum(0, x), x


def relu_backward(dout, cache):
    return dout * (cache > 0)


def dropout_forward(x, dropout_param):
    p = dropout_param["p"]
    mask = np.random.rand(*x.shape) < p
    return x * mask / p, (p, mask)


def dropout_backward(dout, cache):
    p, mask = cache
    return dout * mask / p


def conv_forward_naive(x, w, b, conv_param):
    stride, pad = conv_param["stride"], conv_param["pad"]
    F, _, HH, WW = w.shape
    x_pad = np.pad(x, ((0, 0), (0, 0), (pad, pad), (pad, pad)))
    out = np.zeros((len(x), F, 1 + (x_pad.shape[2] - HH) // stride, 1 + (x_pad.shape[3] - WW) // stride))
    for i, j in np.ndindex(out.shape[2:]):
        patch = x_pad[:, :, i * stride : i * stride + HH, j * stride : j * stride + WW]
        out[:, :, i, j] = np.tensordot(patch, w, ([1, 2, 3], [1, 2, 3])) + b
    return out, (x, x_pad, w, stride, pad)


def conv_backward_naive(dout, cache):
    x, x_pad, w, stride, pad = cache
    (H, W), (HH, WW) = x.shape[2:], w.shape[2:]
    dx_pad, dw = np.zeros_like(x_pad), np.zeros_like(w)
    for n, f, i, j in np.ndindex(dout.shape):
        top, left = i * stride, j * stride
        dw[f] += x_pad[n, :, top : top + HH, left : left + WW] * dout[n, f, i, j]
        dx_pad[n, :, top : top + HH, left : left + WW] += w[f] * dout[n, f, i, j]
    return dx_pad[:, :, pad : pad + H, pad : pad + W], dw, dout.sum(axis=(0, 2, 3))


def windows(x, pool_param):
    """Each output's row and column, and the part of x that it comes from."""
    HH, WW, stride = pool_param["pool_height"], pool_param["pool_width"], pool_param["stride"]
    rows, columns = 1 + (x.shape[2] - HH) // stride, 1 + (x.shape[3] - WW) // stride
    for i, j in np.ndindex(rows, columns):
        yield i, j, np.s_[:, :, i * stride : i * stride + HH, j * stride : j * stride + WW]


def pool(x, pool_param, summary):
    parts = list(windows(x, pool_param))
    out = np.zeros((*x.shape[:2], parts[-1][0] + 1, parts[-1][1] + 1))
    for i, j, window in parts:
        out[:, :, i, j] = summary(x[window], axis=(2, 3))
    return out, (x, pool_param)


def max_pool_forward_naive(x, pool_param):
    return pool(x, pool_param, np.max)


def max_pool_backward_naive(dout, cache):
    x, pool_param = cache
    dx = np.zeros_like(x)
    for i, j, window in windows(x, pool_param):
        mask = x[window] == x[window].max(axis=(2, 3), keepdims=True)
        dx[window] += mask * dout[:, :, i, j, None, None]
    return dx


def avg_pool_forward_naive(x, pool_param):
    return pool(x, pool_param, np.mean)


def avg_pool_backward_naive(dout, cache):
    x, pool_param = cache
    dx = np.zeros_like(x)
    for i, j, window in windows(x, pool_param):
        dx[window] += dout[:, :, i, j, None, None] / x[window][0, 0].size
    return dx


def batchnorm_forward(x, gamma, beta, bn_param):
    std = np.sqrt(x.var(axis=0) + bn_param.get("eps", 1e-5))
    x_hat = (x - x.mean(axis=0)) / std
    return gamma * x_hat + beta, (x, x_hat, gamma, std)


def batchnorm_backward(dout, cache):
    x, x_hat, gamma, std = cache
    N = len(x)
    centred = x - x.mean(axis=0)
    dx_hat = gamma * dout
    dvar = -0.5 * np.sum(dx_hat * centred, axis=0) / std**3
    dmean = -np.sum(dx_hat, axis=0) / std
    dx = dx_hat / std + dvar * 2 * centred / N + dmean / N
    return dx, np.sum(dout * x_hat, axis=0), np.sum(dout, axis=0)


def layernorm_forward(x, gamma, beta, ln_param):
    std = np.sqrt(x.var(axis=1, keepdims=True) + ln_param.get("eps", 1e-5))
    x_hat = (x - x.mean(axis=1, keepdims=True)) / std
    return gamma * x_hat + beta, (x_hat, gamma, std)


def layernorm_backward(dout, cache):
    x_hat, gamma, std = cache
    D = x_hat.shape[1]
    g = dout * gamma
    dx = (g - g.sum(axis=1, keepdims=True) / D - x_hat * (g * x_hat).sum(axis=1, keepdims=True) / D) / std
    return dx, (dout * x_hat).sum(0), dout.sum(0)
