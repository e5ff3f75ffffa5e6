"""The models whose files from version 0.3.0 are in `api/pinned`. Pickles name this module.

The files are never written again. To pin another version, run this with that version installed:
`python -c "import pinned_models; pinned_models.write(FOLDER)"`.
"""

from pathlib import Path

import torch
from torch import nn

import octavo


def plain():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    ).eval()


class InParts(nn.Module):
    """No graph holds its branch. What is left to PyTorch is exact, so any CPU gives its bits."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, x):
        hidden = self.first(x)
        return self.second(hidden if x.flatten().tolist()[0] > 0 else -hidden)


def write(folder):
    torch.manual_seed(0)
    folder, images = Path(folder), torch.randn(8, 8, 2, 4, 4)
    trainable = octavo.prepare_qat(plain(), images[0])
    optimizer = torch.optim.Adam(trainable.parameters(), 0.01)
    for batch in images:
        optimizer.zero_grad()
        trainable(batch).square().mean().backward()
        optimizer.step()
    for name, gain in trainable.named_parameters():
        if name.endswith("log_gain"):  # Then every CPU rounds its exponential to the same float.
            gain.data = ((gain.data.double().exp() * 256).round() / 256).log().float()
    rows = torch.randn(8, 8, 4)
    models = {
        "plain": (octavo.quantize(plain(), [*images]), images[:2, :3] / 2),
        "in_parts": (
            octavo.quantize(InParts().eval(), [*rows]),
            torch.stack([rows[0, :3], -rows[0, :3]]) / 2,
        ),
        "trainable": (trainable, images[:2, :3] / 2),
    }
    answers = {}
    for name, (model, batches) in models.items():
        torch.save(model, folder / f"{name}.pt")
        torch.save(model.state_dict(), folder / f"{name}_state.pt")
        fast = octavo.convert(model) if model is trainable else model
        answers[name] = [(x.clone(), fast(x)) for x in batches]
    torch.save(answers, folder / "answers.pt")
