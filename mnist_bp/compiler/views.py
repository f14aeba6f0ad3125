"""Strided views of a matrix: transposes, slices, reshapes, broadcasts and image patches."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, int]
#: A matrix axis as nested dimensions, outermost first, each a (size, stride).
Axis = tuple[tuple[int, int], ...]


class View(NamedTuple):
    """Element (i, j) is at `offset` + the i-th offset of `rows` + the j-th offset of `columns`.

    In a graph, offsets count the base's elements in row-major order. In the CPU backend's memory they count bytes.
    """

    offset: int
    rows: Axis
    columns: Axis

    @classmethod
    def create(cls, offset: int, rows: Iterable[tuple[int, int]], columns: Iterable[tuple[int, int]]) -> "View":
        """Return the view in canonical form, so that equivalent views compare equal."""
        return cls(offset, _merge_dimensions(rows), _merge_dimensions(columns))

    @classmethod
    @lru_cache(maxsize=4096)
    def identity(cls, shape: Shape) -> "View":
        return cls.slice(shape, range(shape[0]), range(shape[1]))

    @classmethod
    def slice(cls, shape: Shape, rows: range, columns: range) -> "View":
        offset = rows.start * shape[1] + columns.start
        return cls.create(offset, [(len(rows), rows.step * shape[1])], [(len(columns), columns.step)])

    @property
    def shape(self) -> Shape:
        return prod(size for size, _ in self.rows), prod(size for size, _ in self.columns)

    @property
    def T(self) -> "View":
        return View(self.offset, self.columns, self.rows)

    @property
    def repeats_rows(self) -> bool:
        return any(stride == 0 for _, stride in self.rows)

    def overlaps(self, other: "View", column_count: int) -> bool:
        """Return whether two views of a matrix with `column_count` columns may share an element."""
        indices = []
        for view in (self, other):
            row, column = divmod(view.offset, column_count)
            rows, columns = compute_offsets(view.rows), column + compute_offsets(view.columns)
            if (rows % column_count).any() or columns.max() >= column_count:
                return True
            indices.append((row + rows // column_count, columns))
        return all(np.isin(first, second).any() for first, second in zip(*indices, strict=True))

    def selects_whole_rows(self, shape: Shape) -> bool:
        """Return whether each row of the view is a complete row of a base of `shape`."""
        aligned = all(offset % shape[1] == 0 for offset in (self.offset, *(stride for _, stride in self.rows)))
        return aligned and self.columns == View.identity(shape).columns

    def compose(self, inner: "View") -> "View | None":
        """Return this view of the view `inner` as a single view, or None if strides cannot express it."""
        dimensions = (*inner.rows, *inner.columns)
        sizes = [size for size, _ in dimensions]

        def compute_offset(index: Sequence[int]) -> int:
            return sum(coordinate * stride for coordinate, (_, stride) in zip(index, dimensions, strict=True))

        start = _unravel_index(self.offset, sizes)
        last_index, axes = start, []
        for axis in (self.rows, self.columns):
            split = [piece for dimension in axis for piece in _split_dimension(*dimension, sizes)]
            steps = [(size, _unravel_index(stride, sizes)) for size, stride in split]
            for size, step in steps:
                last_index = [last + (size - 1) * delta for last, delta in zip(last_index, step, strict=True)]
            axes.append([(size, compute_offset(step)) for size, step in steps])
        if any(last >= size for last, size in zip(last_index, sizes, strict=True)):
            return None  # a coordinate would carry into the next dimension
        return View.create(inner.offset + compute_offset(start), *axes)


def compute_offsets(axis: Axis) -> NDArray[np.int64]:
    """Return the offset of each index along `axis`."""
    offsets = np.zeros(1, np.int64)
    for size, stride in axis:
        offsets = (offsets[:, None] + np.arange(size) * stride).ravel()
    return offsets


def count_row_dims(shape: Sequence[int]) -> int:
    """Return how many leading dimensions of a tensor form the rows of its matrix.

    Single-channel images keep their width as columns; they would otherwise be one long column.
    """
    return len(shape) - (2 if len(shape) > 3 and shape[-1] == 1 else 1)


def _merge_dimensions(dimensions: Iterable[tuple[int, int]]) -> Axis:
    merged: list[tuple[int, int]] = []
    for size, stride in dimensions:
        if size != 1 and merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size != 1:
            merged.append((size, stride))
    return tuple(merged)


def _unravel_index(flat_index: int, sizes: Sequence[int]) -> list[int]:
    """Return the coordinates of `flat_index` in an array of shape `sizes`. The outermost one is unbounded."""
    coordinates = []
    for size in reversed(sizes[1:]):
        flat_index, coordinate = divmod(flat_index, size)
        coordinates.append(coordinate)
    return [flat_index, *reversed(coordinates)] if sizes else []


def _split_dimension(size: int, stride: int, sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Split a dimension wherever it evenly crosses a dimension boundary of an array of shape `sizes`."""
    for k in reversed(range(1, len(sizes))):
        span = prod(sizes[k:])
        if 0 < stride < span < size * stride and span % stride == 0 and size % (span // stride) == 0:
            return [*_split_dimension(size * stride // span, span, sizes), (span // stride, stride)]
    return [(size, stride)]
