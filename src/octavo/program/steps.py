"""The kinds of step in a Program. `docs/arithmetic.md` defines what each one computes.

A step's `live` marks the rows that the model's outputs depend on. It is a licence, not an order:
elsewhere an engine may compute as usual, or else store zeros (a Loop) or nothing (other steps).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, TypeAlias, assert_never

from octavo.program.cached import cached_property
from octavo.program.dims import Shape
from octavo.program.expr import Expr, nodes
from octavo.program.tallies import Tally
from octavo.program.views import View


@dataclass(frozen=True)
class Store:
    view: View
    value: Expr
    tally: Tally | None = None

    @cached_property
    def nodes(self) -> list[Expr]:
        return nodes([self.value])


@dataclass(frozen=True)
class Window:
    """How a kernel slides over the spatial axes. Each field has one entry an axis.

    Output position `o` and tap `t` read input position
    `(o * stride + t * dilation - padding) / spread`, if that is whole and inside the input.
    A spread above 1 makes a transposed convolution.
    """

    kernel: Shape = ()
    stride: Shape = ()
    dilation: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    spread: tuple[int, ...] = ()
    output: Shape = ()


@dataclass(frozen=True)
class Loop:
    """Evaluate expressions at every point of `shape`. Reductions run along the last axis.

    A store whose last axis is 1, where the loop's is not, takes one value a row.
    `live` is bools of the loop's shape, the same along each row.
    """

    kind: ClassVar[str] = "loop"
    name: str
    shape: Shape
    stores: tuple[Store, ...]
    live: View | None = None


@dataclass(frozen=True)
class Product:
    """A convolution or, with no spatial axes, a Linear, followed by its epilogue.

    `input` is [batch, *spatial, channels] and `weight` names a constant of shape
    [N, *kernel, channels / groups]. The store is [M, N], with a row for each output position,
    and finds the sum of `(input - zero_point) * weight` in its `total`. A Linear's `live` is int32
    [M], and counts the live rows up to and including each one. `density` is the share of inputs
    that are expected to differ from the zero point. It only helps an engine to choose a kernel.
    """

    kind: ClassVar[str] = "product"
    name: str
    input: View
    weight: str
    store: Store
    window: Window = field(default_factory=Window)
    groups: int = 1
    zero_point: int = 0
    live: View | None = None
    density: float = 1.0


@dataclass(frozen=True)
class Pool:
    """The maximum or the sum of each window, channel by channel. Shapes are those of a Product.

    A `long_sum` adds floats in float64, and rounds its total once.
    """

    kind: ClassVar[str] = "pool"
    name: str
    input: View
    op: Literal["max", "sum", "long_sum"]
    store: Store
    window: Window


@dataclass(frozen=True)
class MatMul:
    """A float product of two activations: [*batch, M, K] by [*batch, K, N]."""

    kind: ClassVar[str] = "matmul"
    name: str
    left: View
    right: View
    output: View


@dataclass(frozen=True)
class Attention:
    """`softmax(scale * query @ key.T + mask) @ value`, each [*batch, length, width].

    The mask is [*batch, queries, keys]: floats to add, or bools that are true where a key counts.
    `live` is bools, [*batch, queries]. With `integer`, the scores are products of int16 values,
    and with `integer_values` the result is too.
    """

    kind: ClassVar[str] = "attention"
    name: str
    query: View
    key: View
    value: View
    mask: View | None
    scale: float
    output: View
    live: View | None = None
    integer: bool = False
    integer_values: bool = False


@dataclass(frozen=True)
class Recurrence:
    """Carries states of shape [batch, H] through time. Each store, [time, batch, H], updates one.

    At each time the first state is multiplied by `weight`, a float constant [gates * H, H].
    The stores' totals are numbered: first that product's gates, then the states as they were.
    """

    kind: ClassVar[str] = "recurrence"
    name: str
    initial: tuple[View, ...]
    weight: str
    stores: tuple[Store, ...]
    backwards: bool = False


@dataclass(frozen=True)
class Scatter:
    """For each `i` in order, `output[index[i]]` becomes or gains `value[i]`, if it exists."""

    kind: ClassVar[str] = "scatter"
    name: str
    index: View
    value: View
    output: View
    accumulate: bool


Step: TypeAlias = Loop | Product | Pool | MatMul | Attention | Recurrence | Scatter


def total_dtype(step: Product | Pool) -> str:
    return "float32" if step.input.dtype == "float32" else "int32"


def may_be_integer(step: Attention) -> bool:
    """Whether its keys are whole blocks of int16, and its scale neither flips nor loses them."""
    depth = step.key.shape[-1]
    return isinstance(depth, int) and depth in range(16, 1025, 16) and 2**-10 <= step.scale <= 2**10


def may_have_integer_values(step: Attention) -> bool:
    width = step.value.shape[-1]
    return step.integer and isinstance(width, int) and width in range(16, 1025, 16)


def padding_mask(step: Attention) -> View | None:
    """The mask as [*batch, 1, keys], if it is bools that are the same for all queries."""
    mask = step.mask
    steady = mask is not None and mask.dtype == "bool" and mask.strides[-2] == 0
    return mask.narrow(-2, 0, 1) if mask is not None and steady else None


def stores(step: Step) -> tuple[Store, ...]:
    match step:
        case Loop() | Recurrence():
            return step.stores
        case Product() | Pool():
            return (step.store,)
        case MatMul() | Attention() | Scatter():
            return ()
        case _:
            assert_never(step)


def with_stores(step: Step, new: Sequence[Store]) -> Step:
    match step:
        case Loop() | Recurrence():
            return replace(step, stores=tuple(new))
        case Product() | Pool():
            return replace(step, store=new[0])
        case MatMul() | Attention() | Scatter():
            return step
        case _:
            assert_never(step)


def with_values(step: Step, values: Sequence[Expr]) -> Step:
    """The step with these values in its stores, which keep their views and tallies."""
    pairs = zip(stores(step), values, strict=True)
    return with_stores(step, [replace(store, value=value) for store, value in pairs])


def has_tally(step: Step) -> bool:
    return any(store.tally for store in stores(step))


def expressions(step: Step) -> list[Expr]:
    """Every node of the step, in an order that engines use to number its checks."""
    return list(dict.fromkeys([node for store in stores(step) for node in store.nodes]))


def reads(step: Step) -> list[View]:
    """The views that the step reads, ranges included."""
    operands = [v for name, v in vars(step).items() if isinstance(v, View) and name != "output"]
    operands += step.initial if isinstance(step, Recurrence) else ()
    return operands + [node.view for node in expressions(step) if node.view is not None]


def writes(step: Step) -> list[View]:
    return (
        [step.output]
        if isinstance(step, MatMul | Attention | Scatter)
        else [s.view for s in stores(step)]
    )
