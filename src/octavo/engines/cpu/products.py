"""Chooses the kernel of a Product, by a fixed model of their times. All give the same sums."""

from octavo.engines.cpu.depthwise import depthwise_kernel
from octavo.engines.cpu.gemm import gemm_kernel
from octavo.engines.cpu.kernel import Kernel, Workshop
from octavo.engines.cpu.sparse import sparse_kernel, sparse_time
from octavo.engines.cpu.stem import stem_kernel, stem_time
from octavo.engines.cpu.winograd import winograd_kernel, winograd_time
from octavo.program.analysis import is_depthwise
from octavo.program.steps import Product


def product_kernel(step: Product, shop: Workshop, index: int) -> Kernel:
    if is_depthwise(step):
        return depthwise_kernel(step, shop, index)
    times = {
        gemm_kernel: 1.0,
        winograd_kernel: winograd_time(step, shop),
        stem_kernel: stem_time(step, shop),
        sparse_kernel: sparse_time(step, shop.isa),
    }
    return min(times, key=times.__getitem__)(step, shop, index)
