"""Strided windows onto flat buffers. Changing a layout makes a new view and moves no data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from octavo.program.dims import Dim, Shape, exact_quotient, product, typical

ITEM_SIZES = {"bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8}
ITEM_SIZES |= {"float32": 4, "float64": 8}
FLOATS = ("float32", "float64")


@dataclass(frozen=True)
class View:
    """Element `i` is `buffer[offset + sum(i * strides)]`, counted in elements.

    With no buffer, the element is that index itself, as an int64. Ranges and sizes used as
    numbers are such views, so they take no memory.
    """

    buffer: str | None
    dtype: str
    shape: Shape
    strides: Shape
    offset: Dim = 0

    def permute(self, order: Sequence[int]) -> "View":
        return replace(
            self,
            shape=tuple(self.shape[axis] for axis in order),
            strides=tuple(self.strides[axis] for axis in order),
        )

    def narrow(self, axis: int, start: Dim, length: Dim, step: Dim = 1) -> "View":
        stride = self.strides[axis]
        return replace(
            self,
            shape=with_item(self.shape, axis, length),
            strides=with_item(self.strides, axis, 0 if length == 1 else stride * step),
            offset=self.offset + start * stride,
        )

    def expand(self, shape: Shape) -> "View":
        """Repeat along new leading axes and along axes of size 1."""
        kept = tuple(0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(kept)) + kept)

    def reshape(self, shape: Shape) -> "View | None":
        """The same elements in row-major order, or None if strides cannot reach them."""
        runs = _runs(self.shape, self.strides)
        strides: list[Dim] = []
        left: Dim | None = 1
        stride: Dim = 0
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            if left == 1 and runs:
                left, stride = runs.pop()
            if left is None or (left := exact_quotient(left, size)) is None:
                return None
            strides.append(stride)
            stride = stride * size
        if runs or left != 1:
            return None
        return replace(self, shape=shape, strides=tuple(reversed(strides)))

    def axis_order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost in memory. Repeated axes count as outermost."""
        sizes = [typical(stride) for stride in self.strides]
        return tuple(sorted(range(len(sizes)), key=lambda axis: (sizes[axis] > 0, -sizes[axis])))

    def is_contiguous(self) -> bool:
        return [stride for _, stride in _runs(self.shape, self.strides)] in ([], [1])

    def has_dense_rows(self) -> bool:
        return self.shape[-1] == 1 or self.strides[-1] == 1

    def last_index(self) -> Dim:
        """The largest index reached, if the view is not empty and no stride is negative."""
        spans = ((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return sum(spans, self.offset)


def dense(buffer: str | None, dtype: str, shape: Shape, order: Sequence[int] = ()) -> View:
    """A view of a whole buffer, whose axes lie in memory in `order` (row-major if not given)."""
    strides: list[Dim] = [0] * len(shape)
    stride: Dim = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = 0 if shape[axis] == 1 else stride
        stride = stride * shape[axis]
    return View(buffer, dtype, shape, tuple(strides))


def positions(shape: Shape, axis: int) -> View:
    """Each element's own index along `axis`."""
    return View(None, "int64", shape, with_item((0,) * len(shape), axis, int(shape[axis] != 1)))


def size_as_number(size: Dim, shape: Shape = ()) -> View:
    return View(None, "int64", shape, (0,) * len(shape), size)


def with_item(shape: Shape, axis: int, item: Dim) -> Shape:
    items = list(shape)
    items[axis] = item
    return tuple(items)


def _runs(shape: Shape, strides: Shape) -> list[tuple[Dim, Dim]]:
    """Merge neighbouring axes that step evenly, into pairs of size and stride."""
    runs: list[tuple[Dim, Dim]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if runs and runs[-1][1] == stride * size:
            size = product((runs.pop()[0], size))
        runs.append((size, stride))
    return runs
