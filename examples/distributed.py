"""Calibrate on shards, then fine-tune with DistributedDataParallel.

torchrun --nproc-per-node 2 examples/distributed.py
"""

import torch
import torch.distributed as dist
from torch import nn

import octavo

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3)).eval()
shard = [torch.randn(4, 3, 16, 16) for _ in range(16)][rank::ranks]

fast = octavo.quantize(model, shard, distributed=True)
print(f"Rank {rank} has a model of {fast.report.sqnr_db:.1f} dB.")

trainable = nn.parallel.DistributedDataParallel(octavo.prepare_qat(model, shard[0]))
optimizer = torch.optim.Adam(trainable.parameters(), 1e-4)
for x in shard:
    optimizer.zero_grad()
    nn.functional.mse_loss(trainable(x), model(x).detach()).backward()
    optimizer.step()
tuned = octavo.convert(trainable)
print(f"After training, rank {rank} answers {tuned(torch.ones(1, 3, 5, 5)).sum():.6f}.")

dist.destroy_process_group()
