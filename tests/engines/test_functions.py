"""The elementary functions in float64, exact powers and logarithms, and large angles."""

import functools

import mpmath
import numpy as np
import pytest
import torch
from engine_checks import FASTEST, run_everywhere
from engines.test_arithmetic import FUNCTIONS, program_of

from octavo.program import angles, powers

DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])


def computed(function, *arrays):
    program = program_of(lambda *xs: [function(*xs)], *(x.dtype.name for x in arrays))
    return run_everywhere(program, arrays, isas=FASTEST)[0][0]


def errors_in_last_places(actual, exact, *arrays):
    with mpmath.workprec(200):
        wanted = [exact(*(mpmath.mpf(float(x)) for x in xs)) for xs in zip(*arrays, strict=True)]
        errors = [float(abs(float(a) - b)) for a, b in zip(actual, wanted, strict=True)]
    return np.array(errors) / np.spacing(np.abs(np.array(wanted, actual.dtype)))


@pytest.mark.parametrize(
    "name",
    [
        "exp",
        "exp2",
        "expm1",
        "log",
        "log1p",
        "erf",
        "atan",
        "sigmoid",
        "tanh",
        "sin",
        "cos",
        "gelu",
    ],
)
def test_float64_functions_are_as_close_as_documented(name):
    sizes = np.logspace(-323, 308, 3000)
    x = np.array([*sizes, *-sizes, *np.linspace(-750, 750, 2001), *np.linspace(-7, 7, 2001)])
    x = x if name == "gelu" else np.array([*x, np.nan, np.inf, -np.inf])
    exact = torch.nn.functional.gelu if name == "gelu" else getattr(torch, name)
    slack = 1e-15 if name in ("sin", "cos", "gelu") else 1e-307
    np.testing.assert_allclose(computed(FUNCTIONS[name], x), exact(torch.tensor(x)), 1e-15, slack)


@DTYPES
@pytest.mark.parametrize("base", [None, 2, 10])
def test_logarithms_are_rounded_once(base, dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    spread = np.exp2(rng.uniform(limits.minexp - limits.nmant, limits.maxexp, 500))
    x = np.array([*spread, *rng.uniform(0.5, 2, 1000)], dtype)
    actual = computed(functools.partial(powers.logarithm, base=base), x)
    assert errors_in_last_places(actual, lambda x: mpmath.log(x, base), x).max() < 0.51


@DTYPES
def test_powers_are_rounded_once(dtype):
    rng = np.random.default_rng(0)
    x = np.exp(rng.normal(0, 1, 1500) * rng.choice([0.01, 0.3, 10], 1500)).astype(dtype)
    y = (rng.uniform(-0.6, 0.6, 1500) * np.finfo(dtype).maxexp / np.log2(x)).astype(dtype)
    assert errors_in_last_places(computed(powers.power, x, y), mpmath.power, x, y).max() < 0.6


@DTYPES
def test_whole_powers_and_their_logarithms_are_exact(dtype):
    most = 2 ** (np.finfo(dtype).nmant + 1)
    triples = [(x, n, x**n) for x in range(2, 200) for n in range(54) if x**n <= most]
    base, exponent, result = np.array(triples, dtype).T.copy()
    np.testing.assert_array_equal(computed(powers.power, base, exponent), result)
    for each in (2, 10):
        logarithms = computed(functools.partial(powers.logarithm, base=each), result[base == each])
        np.testing.assert_array_equal(logarithms, exponent[base == each])


@DTYPES
def test_an_angle_of_zero_is_exact(dtype):
    zeros = np.array([0.0, -0.0], dtype)
    assert computed(angles.sin, zeros).tobytes() == zeros.tobytes()
    assert computed(angles.cos, zeros).tolist() == [1, 1]
