"""The tensors that a graph quantizes, and what the survey saw of each."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from octavo.graph.choice import Group, groups
from octavo.graph.flow import integer_flow
from octavo.graph.layers import Layer
from octavo.graph.nodes import aten, observer_at, source
from octavo.graph.rotation import BLOCK, rotated
from octavo.observers.base import Observer
from octavo.observers.uncalibrated import DynamicObserver


@dataclass(frozen=True)
class Activations:
    """A sample of a tensor's rows, each with one value a channel.

    Errors `e` in the rows stand for the noise `weights @ e^2 @ sensitivity`. `lows` and `highs`
    have the extremes of each piece, whose rows number `count` in all. `excess` is how much further
    all calibration data went below and above them, as a share of the largest magnitude.

    Where an image is flat its pixels round alike, and their errors add up. `coherence` is by how
    much that multiplies the noise.
    """

    rows: Tensor
    weights: Tensor
    sensitivity: Tensor
    lows: Tensor
    highs: Tensor
    count: int
    excess: tuple[float, float] = (0.0, 0.0)
    coherence: float = 1.0

    @property
    def peak(self) -> float:
        return float(torch.maximum(-self.lows.min(), self.highs.max()))

    def noise(self, errors: Tensor) -> float:
        return float(self.weights @ errors.square() @ self.sensitivity) * self.coherence

    def rescaled(self, scale: Tensor, shift: Tensor | None = None) -> "Activations":
        """Those of `(x - shift) / scale`."""
        rows, lows, highs = (
            (x if shift is None else x - shift) / scale for x in (self.rows, self.lows, self.highs)
        )
        sensitivity = self.sensitivity * scale.square()
        return replace(self, rows=rows, lows=lows, highs=highs, sensitivity=sensitivity)

    def rotated(self) -> "Activations":
        """For a dynamic site, which needs no extremes."""
        return replace(
            self, rows=rotated(self.rows), sensitivity=rotated_sensitivity(self.sensitivity)
        )


@dataclass(eq=False)
class Site:
    """An observer node. `layers` read it as their input, and `groups` are all that read it.

    `axis` is that of its channels, if it has one of fixed size. `fixed` says that a user's
    QConfig or the back end has decided its range.
    """

    node: Node
    observer: Observer
    layers: list[Layer]
    groups: list[Group]
    axis: int | None
    fixed: bool
    seen: Activations = field(init=False)

    @property
    def is_dynamic(self) -> bool:
        return isinstance(self.observer, DynamicObserver)

    def as_channels(self, x: Tensor) -> Tensor:
        """`x` as [before, channels, after]."""
        if self.axis is None:
            return x.reshape(-1, 1, 1)
        return x.reshape(x.shape[: self.axis].numel(), x.shape[self.axis], -1)


def find_sites(module: GraphModule, layers: list[Layer]) -> list[Site]:
    """An observer before a pool or a cat is no site: the one after it has the same integers."""
    flow = integer_flow(module.graph)
    owners = {node: group for group in groups(module.graph) for node in group.nodes}
    by_node = {layer.node: layer for layer in layers}
    sites, fixed = [], set()
    for node in module.graph.nodes:
        if node.meta.get("observes") not in ("input", "output"):
            continue
        observer, tensor = observer_at(module, node), source(node)
        assert observer is not None
        readers = [user for user in node.users if (tensor, user) in flow.reads]
        involved = [owners[user] for user in readers]
        is_written = node.meta["observes"] == "output" and tensor in flow.writes
        writers = [owners[tensor]] if is_written else []
        if any(group.choice.fixed for group in involved + writers):
            fixed.add(observer)
        if is_written or not all(group.choice.shares_observer for group in involved):
            own = [by_node[user] for user in readers if user in by_node]
            sites.append(Site(node, observer, own, involved, _axis(node, own), False))
    for site in sites:
        site.fixed = site.observer in fixed or bool(site.observer.known_scale)
    return sites


def rotated_sensitivity(sensitivity: Tensor) -> Tensor:
    """An error in a rotated channel comes back as a sixteenth of it in each of the block."""
    return sensitivity.view(-1, BLOCK).sum(1).repeat_interleave(BLOCK) / BLOCK**2


def channel_axis(layer: Node) -> int:
    """That of a layer's input and of its output."""
    return 1 if layer.target is aten.convolution.default else len(layer.meta["shape"]) - 1


def _axis(node: Node, layers: list[Layer]) -> int | None:
    if layers:
        return channel_axis(layers[0].node)
    dims = node.meta.get("dims", ())
    steady = [axis for axis, size in enumerate(dims) if axis and isinstance(size, int)]
    return steady[0] if steady else None


def extremes(seen: list[Activations]) -> tuple[float, float]:
    """The range of all calibration data over sites that share an observer. It includes 0."""
    low = min(0.0, *(float(torch.min(each.lows)) for each in seen))
    high = max(0.0, *(float(torch.max(each.highs)) for each in seen))
    (below, above), peak = seen[0].excess, max(-low, high)
    return low - below * peak, high + above * peak
