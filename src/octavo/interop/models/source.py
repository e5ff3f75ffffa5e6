"""A float model, and what its source says about it."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.export import ExportedProgram


@dataclass(frozen=True)
class ModelSource:
    model: nn.Module | ExportedProgram
    name: str
    """As the saved file records it: with no folders of this machine."""
    processor: str | None = None
    """The hub name or folder that has its tokenizer or image processor."""
    labels: tuple[str, ...] = ()
    fixed_sizes: tuple[int | None, ...] = ()
    """The first input's sizes, where an export fixed them."""
    tokenizer: Any = None
    """One that came with the model, set up for it."""
    text_settings: dict[str, Any] = field(default_factory=dict)
    """A sentence model's prompts and its limit on tokens."""

    def fixed_size(self, axis: int) -> int | None:
        return self.fixed_sizes[axis] if axis < len(self.fixed_sizes) else None
