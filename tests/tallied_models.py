"""For each kind of kernel, a model in which it writes integers, and the shape of an input."""

import torch
from small_models import Model
from torch import nn


def _then_read(layer, channels, *shape):
    return nn.Sequential(*layer, nn.Conv2d(channels, 4, 1)), shape


def _joined(m, x):
    return m.mix(torch.cat([m.left(x).relu(), m.right(x).relu()], 1))


KERNELS = {
    "thin": lambda: _then_read([nn.Conv2d(3, 24, 3), nn.ReLU()], 24, 3, 9, 11),
    "deep": lambda: _then_read([nn.Conv2d(300, 70, 1)], 70, 300, 3, 5),
    "winograd": lambda: _then_read([nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()], 32, 32, 9, 6),
    "stem": lambda: _then_read([nn.Conv2d(3, 16, 7, 2, 3), nn.ReLU6()], 16, 3, 17, 22),
    "depthwise": lambda: _then_read([nn.Conv2d(40, 40, 3, groups=40)], 40, 40, 7, 9),
    "pool": lambda: _then_read([nn.Conv2d(4, 8, 1), nn.ReLU(), nn.AvgPool2d(2)], 8, 4, 6, 10),
    "norm": lambda: _then_read([nn.LayerNorm(7), nn.SiLU()], 5, 5, 4, 7),
    "cat": lambda: (
        Model(_joined, left=nn.Conv2d(4, 8, 1), right=nn.Conv2d(4, 5, 1), mix=nn.Conv2d(13, 4, 1)),
        (4, 5, 6),
    ),
}


def calls_of(name):
    shape = KERNELS[name]()[1]
    return [[(gain * torch.randn(count, *shape)).numpy()] for count, gain in ((3, 1.5), (1, 1))]
