"""ResNet-18 and MobileNetV2, with the parameter names of the timm checkpoints."""

from collections import OrderedDict

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn


def resnet18() -> nn.Module:
    return _with_weights(ResNet18(), "timm/resnet18.a1_in1k")


def mobilenetv2() -> nn.Module:
    return _with_weights(MobileNetV2(), "timm/mobilenetv2_100.ra_in1k")


def _with_weights(model: nn.Module, repository: str) -> nn.Module:
    model.load_state_dict(load_file(hf_hub_download(repository, "model.safetensors")))
    return model.eval()


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1:
            projection = _conv(inputs, outputs, 1, stride)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(3, 64, 7, 2), nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(BasicBlock(inputs, outputs, stride), BasicBlock(outputs, outputs, 1))
            for inputs, outputs, stride in [(64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)]
        )
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(512, 1000)

    def forward(self, pixel_values: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(pixel_values)).relu())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.pool(x).flatten(1))


class InvertedResidual(nn.Sequential):
    """Widen, filter each channel, narrow. With an expansion of 1 there is no widening."""

    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        wide = inputs * expansion
        depthwise, narrow = _conv(wide, wide, 3, stride, groups=wide), _conv(wide, outputs, 1)
        convs = {"conv_dw": depthwise, "conv_pw": narrow}
        if expansion > 1:
            convs = {"conv_pw": _conv(inputs, wide, 1), "conv_dw": depthwise, "conv_pwl": narrow}
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for number, (name, conv) in enumerate(convs.items(), start=1):
            layers[name], layers[f"bn{number}"] = conv, nn.BatchNorm2d(conv.out_channels)
            if conv is not narrow:
                layers[f"act{number}"] = nn.ReLU6()
        super().__init__(layers)
        self.has_skip = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return x + y if self.has_skip else y


class MobileNetV2(nn.Module):
    # Expansion, channels, blocks and first stride of each stage.
    STAGES = (
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    )

    def __init__(self) -> None:
        super().__init__()
        self.conv_stem, self.bn1 = _conv(3, 32, 3, 2), nn.BatchNorm2d(32)
        self.blocks = nn.Sequential()
        inputs = 32
        for expansion, outputs, count, stride in self.STAGES:
            first = InvertedResidual(inputs, outputs, stride, expansion)
            rest = [InvertedResidual(outputs, outputs, 1, expansion) for _ in range(count - 1)]
            self.blocks.append(nn.Sequential(first, *rest))
            inputs = outputs
        self.conv_head, self.bn2 = _conv(inputs, 1280, 1), nn.BatchNorm2d(1280)
        self.act = nn.ReLU6()
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(1280, 1000)

    def forward(self, pixel_values: Tensor) -> Tensor:
        x = self.blocks(self.act(self.bn1(self.conv_stem(pixel_values))))
        x = self.act(self.bn2(self.conv_head(x)))
        return self.classifier(self.pool(x).flatten(1))
