"""The float model in the form that the peers' tracers need."""

from torch import Tensor, nn

from benchmarks.workloads import Workload, main_output


def free_axes(workload: Workload) -> dict[int, str]:
    """The same for every input. With fixed sizes, ONNX Runtime fuses no attention."""
    if workload.is_text:
        return {0: "batch", 1: "length"}
    return {0: "batch", 2: "height", 3: "width"} if workload.has_free_size else {0: "batch"}


class Positional(nn.Module):
    """Takes the named inputs by position and gives the main output alone."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return main_output(self.model(**dict(zip(self.names, inputs, strict=True))))
