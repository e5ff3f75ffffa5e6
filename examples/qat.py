"""Win back, by training, the accuracy that a digit classifier loses at two or three bits.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, UCI Machine Learning Repository).
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import octavo

torch.manual_seed(0)
pixels, answers = map(torch.tensor, load_digits(return_X_y=True))
order = torch.randperm(len(pixels))
images, labels = pixels[order].float().view(-1, 1, 8, 8) / 16, answers[order]
training = list(zip(images[:1200].split(50), labels[:1200].split(50), strict=True))
test_images, test_labels = images[1200:], labels[1200:]


def train(model, epochs, rate):
    optimizer = torch.optim.Adam(model.train().parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(training))
    for x, y in training * epochs:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        schedule.step()


def predictions(model):
    with torch.no_grad():
        return model.eval()(test_images).argmax(1)


def accuracy(model):
    return 100 * (predictions(model) == test_labels).float().mean().item()


model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
    *(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
    *(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU()),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
)
train(model, epochs=8, rate=1e-2)

few_bits = octavo.QConfig(
    activation=octavo.MinMaxObserver(quant_max=3),
    weight=octavo.MinMaxObserver(
        dtype=octavo.qint8, symmetric=True, axis=0, quant_min=-3, quant_max=3
    ),
)
untrained = octavo.quantize(model, training, qconfig=few_bits)

trainable = octavo.prepare_qat(model, training[0], few_bits)
train(trainable, epochs=8, rate=3e-3)
fast = octavo.convert(trainable)

print(f"Float:          {accuracy(model):.1f}%")
print(f"After quantize: {accuracy(untrained):.1f}%")
print(f"After training: {accuracy(trainable):.1f}%")
print(f"Converted:      {accuracy(fast):.1f}%")
