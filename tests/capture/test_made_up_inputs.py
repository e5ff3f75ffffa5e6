"""Sizes are probed on inputs that are cut and repeated, which must not crash a kernel."""

import contextlib

import pytest
import torch
from small_models import assert_near, assert_same, with_linear
from torch import nn

import octavo


class Bags(nn.Module):
    def __init__(self, from_lengths, **options):
        super().__init__()
        self.from_lengths = from_lengths
        self.table, self.head = nn.EmbeddingBag(50, 16, **options), nn.Linear(16, 8)

    def forward(self, ids, bounds):
        offsets = self.offsets(bounds) if self.from_lengths else bounds
        return self.head(self.table(ids, offsets))

    def offsets(self, lengths):
        ends = nn.functional.pad(lengths.cumsum(0), (1, 0))
        return ends if self.table.include_last_offset else ends[:-1]

    def draw(self, bags):
        lengths = torch.randint(2, 90, (bags,))
        ids = torch.randint(50, (int(lengths.sum()),))
        return ids, lengths if self.from_lengths else self.offsets(lengths)


@pytest.mark.parametrize(
    ("from_lengths", "mode", "include_last_offset", "bags"),
    [(False, "sum", False, 20), (True, "mean", True, 20), (False, "max", False, 1)],
)
def test_bags_of_any_number_and_size_are_taken(from_lengths, mode, include_last_offset, bags):
    model = Bags(from_lengths, mode=mode, include_last_offset=include_last_offset)
    fast = octavo.quantize(model, [model.draw(bags) for _ in range(6)])
    for count in 1, 7, 40:
        assert_near(fast, model, *model.draw(count))


def test_segments_that_pytorch_does_not_check_are_made_legal():
    class Segments(nn.Module):
        def forward(self, x, lengths):
            sums = torch.segment_reduce(x, "sum", lengths=lengths, unsafe=True)
            return sums if len(lengths) > 1 else -sums

    graph = octavo.capture(Segments(), (torch.randn(4000, 5), torch.full((4,), 1000)))
    assert_same(graph, Segments(), torch.randn(9, 5), torch.tensor([2, 7]))
    assert "lengths.shape[0] != 1" in graph.meta["notes"][0]


def test_another_librarys_kernel_never_gets_an_index_that_is_out_of_range():
    highest = []

    @torch.library.custom_op("octavo_test::rows", mutates_args=())
    def rows(x: torch.Tensor, index: torch.Tensor, rois: torch.Tensor) -> torch.Tensor:
        highest.append(max(index.max(), rois[:, 0].max()) - len(x))
        return x[index]

    rows.register_fake(lambda x, index, rois: x.new_empty(index.shape[0], x.shape[1]))

    class Rows(nn.Module):
        def forward(self, x, index, rois):
            return rows(x, index, rois)

    octavo.capture(Rows(), (torch.randn(40, 6), torch.arange(33, 40), torch.full((9, 5), 39.0)))
    assert len(highest) > 4
    assert max(highest) < 0


def test_a_size_is_probed_although_the_examples_indices_do_not_fit_it():
    class Neighbours(nn.Module):
        def forward(self, nodes, edges):
            return nodes[edges] if len(nodes) > 1 else -nodes[edges]

    graph = octavo.capture(Neighbours(), (torch.randn(30, 4), torch.arange(20, 30)))
    with pytest.raises(octavo.OctavoError, match=r"nodes\.shape\[0\] is 1"):
        graph(torch.randn(1, 4), torch.zeros(2, dtype=torch.int64))


def limit_unless_traced(m, x):
    return m.first(x if torch.compiler.is_compiling() or x.abs().max() < 6 else x / 10)


def limit_if_possible(m, x):
    with contextlib.suppress(RuntimeError):
        x = x if x.abs().max() < 6 else x / 10
    return m.first(x)


def change_since_the_last_call(m, x):
    last, m.last = getattr(m, "last", x.mean()), x.mean()
    return m.first(x) + m.last - last


@pytest.mark.parametrize(
    "body", [limit_unless_traced, limit_if_possible, change_since_the_last_call]
)
def test_what_a_trace_cannot_see_shows_on_other_values(body):
    with pytest.raises(octavo.OctavoError, match="from call to call, or its code tests values"):
        octavo.capture(with_linear(body), torch.randn(4, 16))
