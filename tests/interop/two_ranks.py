"""What each rank does under torchrun. `test_distributed.py` repeats it in one process."""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import octavo
from octavo.graph.layers import activation_observers

WEIGHT = octavo.MinMaxObserver(dtype=octavo.qint8, symmetric=True, axis=0)
QCONFIG = octavo.QConfigMapping(
    module_name={"2": octavo.QConfig(activation=octavo.PercentileObserver(), weight=WEIGHT)}
)


def model_and_batches():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3)).eval()
    return model, [(1 + index) * torch.randn(2, 3, 8, 8) for index in range(9)]


def calibrated(model, example, batches):
    prepared = octavo.prepare(model, example, QCONFIG)
    for x in batches:
        prepared(x)
    return prepared


def ranges(prepared):
    return [each.range() for each in activation_observers(prepared)]


def train(trainable, batches):
    optimizer = torch.optim.SGD(trainable.parameters(), 1e-3)
    for x in batches:
        optimizer.zero_grad()
        trainable(x).square().mean().backward()
        optimizer.step()
    return trainable


def main():
    dist.init_process_group("gloo")
    rank, (model, batches) = dist.get_rank(), model_and_batches()
    shard, results = batches[rank::2], {}
    octavo.merge_calibration(prepared := calibrated(model, batches[0], shard))
    results["ranges"] = ranges(prepared)
    results["fast"] = octavo.quantize(model, iter(shard), distributed=True)
    try:
        octavo.quantize(model, [shard[0] * (torch.nan if rank else 1)], distributed=True)
    except octavo.OctavoError as error:
        results["error"] = str(error)
    results["alone"] = octavo.quantize(model, batches * rank, distributed=dist.group.WORLD)
    trainable = octavo.prepare_qat(model, batches[0], other_batches=batches)
    train(parallel := nn.parallel.DistributedDataParallel(trainable), batches[rank:8:2])
    results["state"], results["trained"] = trainable.state_dict(), octavo.convert(parallel)
    Path(sys.argv[1], str(rank)).write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
