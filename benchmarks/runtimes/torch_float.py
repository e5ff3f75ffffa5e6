"""The float model in eager PyTorch, which every other output is compared with."""

import numpy as np
import torch

from benchmarks.runtimes.base import Arrays, Runner, Runtime, Shapes, to_tensors
from benchmarks.workloads import main_output


class TorchFloat(Runtime):
    def open(self, shapes: Shapes | None = None) -> Runner:
        model = self.workload.model

        @torch.inference_mode()
        def run(arrays: Arrays) -> np.ndarray:
            return main_output(model(**to_tensors(arrays))).numpy()

        return run
