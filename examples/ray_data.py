"""Serve a quantized model in Ray Data. Each actor gets a pickled copy."""

import ray
import torch
from torch import nn

import octavo


class Predict:
    def __init__(self, model):
        self.model = model

    def __call__(self, batch):
        return batch | {"scores": self.model(torch.tensor(batch["data"])).numpy()}


model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)).eval()
rows = torch.randn(1000, 64)
fast = octavo.quantize(model, rows[:256].split(32))

# Ray gives each actor one CPU, so its engine should start no further threads.
ray.init(include_dashboard=False, runtime_env={"env_vars": {"OCTAVO_THREADS": "1"}})
scored = ray.data.from_numpy(rows.numpy()).map_batches(
    Predict,
    fn_constructor_args=[fast],
    batch_size=100,
    compute=ray.data.ActorPoolStrategy(size=1),
    num_cpus=1,
)
batch = scored.take_batch(len(rows))
same = torch.equal(torch.tensor(batch["scores"]), fast(torch.tensor(batch["data"])))
print(f"{len(batch['scores'])} rows, with the same bits as here: {same}")
