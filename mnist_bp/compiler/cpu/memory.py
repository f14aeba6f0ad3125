"""Aligned, padded matrices, so that kernels process whole vectors and tiles without edge cases.

Padding holds arbitrary values, which never affect a result because reductions cover only real elements.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from mnist_bp.compiler.graph import Node
from mnist_bp.compiler.views import Shape, View

Array = NDArray[Any]

CACHE_LINE_BYTES = 64  # also the size of the widest vector
TAIL_BYTES = 4 * CACHE_LINE_BYTES
PADDING_ROW_COUNT = 16  # the tallest tile may begin on the last row
_NARROW_LINE_COUNT, _TALL_ROW_COUNT = 8, 1024
_CHUNK_BYTES = 8 << 20  # NumPy requests huge pages from 4 MB up, which reduces TLB misses


class ImageLayout(NamedTuple):
    size: Shape
    pixel_stride: int

    @property
    def line_stride(self) -> int:
        return self.size[1] * self.pixel_stride

    @property
    def image_stride(self) -> int:
        return self.size[0] * self.line_stride


class Arena:
    def __init__(self) -> None:
        self._free: Array = np.empty(0, np.uint8)
        #: Each allocation's start and end address, for bounds checks.
        self.extents: list[tuple[int, int]] = []
        self.external_extents: list[tuple[int, int]] = []

    def allocate_bytes(self, size: int) -> Array:
        size = round_up(size, CACHE_LINE_BYTES)
        if size > len(self._free):
            chunk = np.empty(max(size, _CHUNK_BYTES) + CACHE_LINE_BYTES, np.uint8)
            self._free = chunk[-chunk.ctypes.data % CACHE_LINE_BYTES :]
        allocation, self._free = self._free[:size], self._free[size:]
        allocation.fill(0)
        self.extents.append((allocation.ctypes.data, allocation.ctypes.data + size))
        return allocation

    def allocate_matrix(self, rows: int, columns: int, dtype: DTypeLike = np.float32) -> Array:
        lines = -(-columns * np.dtype(dtype).itemsize // CACHE_LINE_BYTES)
        # An odd line count per row avoids cache set conflicts. For a tall, narrow matrix it wastes too much memory.
        stride = (lines if lines <= _NARROW_LINE_COUNT and rows >= _TALL_ROW_COUNT else lines | 1) * CACHE_LINE_BYTES
        padded_rows = rows + PADDING_ROW_COUNT
        storage = self.allocate_bytes(padded_rows * stride + TAIL_BYTES)[: padded_rows * stride]
        return storage.view(dtype).reshape(padded_rows, -1)[:rows, :columns]

    def copy_array(self, values: Array) -> Array:
        """Return a padded copy of a matrix, or of a vector as one row."""
        values = np.atleast_2d(values)
        copy = self.allocate_matrix(values.shape[0], values.shape[1], values.dtype)
        copy[:] = values
        return copy

    def contains(self, address: int) -> bool:
        return any(low <= address < high for low, high in self.extents)

    def pad_in_place(self, matrix: Tensor) -> bool:
        """Extend the storage of a contiguous `matrix`, so that a kernel may load a vector past its end.

        Its layout and torch's aliases stay valid. Returns False if the memory is not torch's to reallocate.
        """
        storage = matrix.untyped_storage()
        size, required = storage.nbytes(), 4 * (int(matrix.storage_offset()) + matrix.numel()) + TAIL_BYTES
        # After `share_memory_`, torch still reports a storage as resizable, and crashes if it is resized.
        is_resizable = storage.resizable() and not storage.is_shared()
        if not matrix.is_contiguous() or (size < required and not is_resizable):
            return False
        if size < required:
            storage.resize_(required)[size:].fill_(0)
        self.external_extents.append((matrix.data_ptr(), storage.data_ptr() + required))
        return True

    def adopt_tensor(self, tensor: Tensor) -> None:
        """Move the storage of `tensor` into the arena, where both the kernels and torch access it.

        A matrix is stored column-major, so that the right operand of `a @ w.T` has contiguous rows.
        """
        values = tensor.detach().numpy()
        if values.ndim == 2:
            tensor.data = torch.from_numpy(self.copy_array(values.T).T)
        elif values.ndim < 2:
            tensor.data = torch.from_numpy(self.copy_array(values)[0]).view(tensor.shape)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def get_padded_layout(shape: Shape) -> View:
    """Return a row-major layout with padding after each row, as in the arena."""
    return View.create(0, [(shape[0], 2 * shape[1])], [(shape[1], 1)])


def is_dense_block(x: Node) -> bool:
    """Return whether `x` is a unit-stride rectangular block of its base, or the transpose of one."""
    view, row_stride = x.view.compose(get_padded_layout(x.base.shape)), 2 * x.base.shape[1]
    if view is None or len(view.rows) > 1 or len(view.columns) > 1:
        return False
    strides = sorted(stride for _, stride in view.rows + view.columns)
    if x.base.shape[0] == 1 and len(strides) == 2:  # a batch of inputs, which is followed by padding of its own size
        return strides[0] == 1 and strides[1] * PADDING_ROW_COUNT <= x.base.shape[1]
    return strides in ([], [1], [row_stride], [1, row_stride])


def is_dense_batch(x: Node, batch_count: int) -> bool:
    """Return whether each of the `batch_count` row blocks of `x` is a matrix with one unit stride."""
    view = x.view.compose(get_padded_layout(x.base.shape))
    if view is None or len(view.columns) > 1 or view.rows[-1][0] % (x.shape[0] // batch_count):
        return False
    return not view.columns or 1 in (view.rows[-1][1], view.columns[0][1])
