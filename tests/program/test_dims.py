import operator
import pickle
import random

import numpy as np

from octavo.program import dims
from octavo.program.dims import evaluate, symbol
from octavo.program.views import dense

A, B = symbol("a"), symbol("b")


def random_pair(rng, depth):
    """A dim, and a function that computes the same thing on plain integers."""
    if depth == 0:
        leaf = rng.choice(["a", "b", rng.randint(-9, 9)])
        return (
            (symbol(leaf), lambda s: s[leaf]) if isinstance(leaf, str) else (leaf, lambda s: leaf)
        )
    (x, f), (y, g) = random_pair(rng, depth - 1), random_pair(rng, rng.randrange(depth))
    n = rng.choice([1, 2, 3, 4, 6, -2])
    return rng.choice(
        [
            *(
                (op(x, y), lambda s, op=op: op(f(s), g(s)))
                for op in (operator.add, operator.sub, operator.mul)
            ),
            (x // n, lambda s: f(s) // n),
            (x % n, lambda s: f(s) % n),
            (dims.minimum(x, y), lambda s: min(f(s), g(s))),
            (dims.maximum(x, y), lambda s: max(f(s), g(s))),
        ]
    )


def test_simplifying_and_storing_keep_the_value():
    rng = random.Random(0)
    for _ in range(1500):
        dim, plain = random_pair(rng, 4)
        assert dims.from_data(dims.to_data(dim)) == dim == pickle.loads(pickle.dumps(dim))
        for _ in range(4):
            sizes = {"a": rng.randrange(40), "b": rng.randrange(3)}
            assert evaluate(dim, sizes) == plain(sizes)
            assert plain(sizes) >= 0 or not dims.is_nonnegative(dim)


def test_sizes_reached_by_different_convolutions_are_equal():
    def after(size, kernel, stride, padding):
        return (size + 2 * padding - kernel) // stride + 1

    assert after(after(A, 7, 2, 3), 3, 2, 1) == after(after(A, 3, 1, 1), 1, 4, 0)


def test_exact_quotient():
    assert dims.exact_quotient((A + 1) * (B + 2) * 6, (B + 2) * 3) == 2 * A + 2
    assert dims.exact_quotient(A * B + 1, A) is None


def test_a_view_reshapes_exactly_when_numpy_needs_no_copy():
    rng = random.Random(0)
    shapes = [(24,), (2, 12), (6, 4), (2, 3, 4), (4, 1, 6), (2, 2, 3, 2)]
    for _ in range(300):
        old, new = rng.choice(shapes), rng.choice(shapes)
        order = rng.sample(range(len(old)), len(old))
        array = np.arange(24, dtype=np.uint8).reshape(old).transpose(order)
        view = dense("x", "uint8", old).permute(order).reshape(new)
        assert (view is not None) == np.shares_memory(array, array.reshape(new))
        if view:
            np.testing.assert_array_equal(
                np.tensordot(view.strides, np.indices(new), 1), array.reshape(new)
            )
