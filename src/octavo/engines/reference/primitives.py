"""The primitives of `program.expr` on NumPy arrays, and the float matrix product."""

from collections.abc import Callable

import numpy as np

LANES = 16


def fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`a * b + c`, rounded once.

    The product is exact in float64, but the sum is rounded there and again to float32. That errs
    only where the first rounding lands on a float32 tie, so those sums are rounded to odd instead.
    """
    exact = np.multiply(a, b, dtype=np.float64)
    total = np.atleast_1d(exact + c)
    bits = total.view(np.int64)
    ties = (bits & 0x0FFFFFFF) == 0
    if ties.any():
        x, y, rounded = *(np.broadcast_to(v, total.shape)[ties] for v in (exact, c)), total[ties]
        share = rounded - x
        lost = (x - (rounded - share)) + (y - share)
        bits[ties] += np.where(np.isfinite(lost), np.sign(lost) * np.sign(rounded), 0).astype(int)
    return total.astype(np.float32)


def float_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """[..., M, K] by [..., K, N]: one fma for each k in order, starting from 0."""
    total = np.zeros((), np.float32)
    for k in range(left.shape[-1]):
        total = fma(left[..., k, None], right[..., k, None, :], total)
    return total


def maximum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(a > b, a, b)


def minimum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(a < b, a, b)


def lowest(dtype: np.dtype) -> float:
    return -np.inf if dtype.kind == "f" else np.iinfo(dtype).min


def cast(x: np.ndarray, dtype: str) -> np.ndarray:
    """Integers wrap. Floats are truncated and saturate, and NaN gives 0."""
    if x.dtype.kind != "f" or np.dtype(dtype).kind in "bf":
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    high, low = x >= float(limits.max + 1), x <= float(limits.min)
    inside = np.where(high | low | np.isnan(x), 0, x).astype(dtype)
    return np.where(high, limits.max, np.where(low, limits.min, inside))


def _chunks(x: np.ndarray, width: int, fill: float) -> np.ndarray:
    padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % width)]
    return np.pad(x, padding, constant_values=fill).reshape(*x.shape[:-1], -1, width)


def _fold(lanes: np.ndarray, combine: Callable[..., np.ndarray], width: int = 1) -> np.ndarray:
    while (half := lanes.shape[-1] // 2) >= width:
        lanes = combine(lanes[..., half:], lanes[..., :half])
    return lanes


def _reduce(x: np.ndarray, combine: Callable[..., np.ndarray], start: float) -> np.ndarray:
    chunks = _chunks(x, LANES, start)
    lanes = np.full_like(chunks[..., 0, :], start)
    for index in range(chunks.shape[-2]):
        lanes = combine(chunks[..., index, :], lanes)
    return _fold(lanes, combine)


def _peak_group(x: np.ndarray) -> np.ndarray:
    halves = _chunks(x, 2 * LANES, 0).reshape(*x.shape[:-1], -1, 2, LANES)
    quads = _fold(halves, np.add, 4)
    quads = quads[..., 0, :] + quads[..., 1, :]
    groups = (quads[..., ::2] + quads[..., 1::2]).reshape(*x.shape[:-1], -1)
    return np.fmax.reduce(groups, axis=-1, keepdims=True, initial=0)


def _running_sum(x: np.ndarray) -> np.ndarray:
    chunks = _chunks(x, LANES, 0)
    for distance in (1, 2, 4, 8):
        behind = np.zeros_like(chunks)
        behind[..., distance:] = chunks[..., :-distance]
        chunks = chunks + behind
    carried = np.zeros_like(chunks[..., 0, :1])
    for index in range(chunks.shape[-2]):
        chunks[..., index, :] += carried
        carried = chunks[..., index, -1:]
    return chunks.reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]


def _hadamard(x: np.ndarray) -> np.ndarray:
    for distance in (1, 2, 4, 8):
        low, high = np.moveaxis(x.reshape(*x.shape[:-1], -1, 2, distance), -2, 0)
        x = np.stack([low + high, low - high], -2).reshape(x.shape)
    return x


def _in_float64(add_up: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda x: add_up(x.astype(np.float64)).astype(np.float32)


def _shift(shift: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda x, count: shift(x, count & (8 * x.dtype.itemsize - 1))


PRIMITIVES: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fmod": np.fmod,
    "floordiv": np.floor_divide,
    "fma": fma,
    "min": minimum,
    "max": maximum,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "round": np.rint,
    "nearest": lambda x: cast(np.rint(np.where(x < 2**30, x, np.float32(2**30))), "int32"),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": _shift(np.left_shift),
    "shr": _shift(np.right_shift),
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "select": np.where,
    "rarely": np.where,
    "sum": lambda x: _reduce(x, np.add, 0),
    "product": lambda x: _reduce(x, np.multiply, 1),
    "peak": lambda x: _reduce(x, maximum, lowest(x.dtype)),
    "peak_group": _peak_group,
    "running_sum": _running_sum,
    "long_sum": _in_float64(lambda x: _reduce(x, np.add, 0)),
    "long_running_sum": _in_float64(_running_sum),
    "hadamard": _hadamard,
}
