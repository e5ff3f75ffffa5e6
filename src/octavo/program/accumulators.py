"""The bound that keeps a product's integer sums exact."""

import numpy as np

INT32_MAX = 2**31 - 1


def input_reach(dtype: str, zero_point: int) -> int:
    """The largest `|input - zero_point|` that the dtype allows."""
    limits = np.iinfo(dtype)
    return max(limits.max - zero_point, zero_point - limits.min)


def largest_sums(weight: np.ndarray, reach: int) -> np.ndarray:
    """For each output channel, a bound on the size of its sum, whatever the input."""
    rows = weight.reshape(len(weight), -1)
    return np.abs(rows).view(np.uint8).sum(axis=1, dtype=np.int64) * reach  # |-128| wraps to 128.


def sums_fit(weight: np.ndarray, reach: int) -> bool:
    if weight[0].size * 128 * reach <= INT32_MAX:
        return True
    return bool(largest_sums(weight, reach).max() <= INT32_MAX)
