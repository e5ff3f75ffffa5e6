"""A torch.export.ExportedProgram as an ordinary module."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram


class ExportedModel(nn.Module):
    """Takes its arguments by position or by name, which the program's own module does not."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        self.program = program.module()
