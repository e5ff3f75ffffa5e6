"""timm's and torchvision's models, as they come."""

from functools import partial

import pytest
import timm
import torch
import torchvision

import octavo
from benchmarks.scoring import sqnr_db

TORCHVISION = ["resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_5", "squeezenet1_1"]
TIMM = ["test_efficientnet", "test_convnext", "test_vit", "test_nfnet", "test_byobnet"]
MAKERS = {
    **{name: partial(torchvision.models.get_model, name) for name in TORCHVISION},
    **{name: partial(timm.create_model, name) for name in TIMM},
    "test_vit": partial(timm.create_model, "test_vit", dynamic_img_size=False),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_model_is_quantized_whole_and_saved(name, tmp_path):
    torch.manual_seed(0)
    model, side = MAKERS[name](), 160 if name == "test_vit" else 64
    *batches, unseen = (torch.randn(4, 3, side, side) for _ in range(9))
    for layer in model.modules():  # Untrained, they need statistics for signals to pass.
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model.train()(torch.cat(batches))
        expected = model.eval()(unseen[:3]).numpy()
    labels = torch.zeros(32)
    loader = torch.utils.data.DataLoader(list(zip(torch.cat(batches), labels, strict=True)), 4)
    fast = octavo.quantize(model, loader)
    fast.save(tmp_path / "model.safetensors")
    actual = octavo.load(tmp_path / "model.safetensors")(unseen[:3].numpy())
    assert sqnr_db([expected], [actual]) > 20
    assert any(layer.precision == "int8" for layer in fast.report.layers)
    if name in TIMM:
        settings = timm.data.resolve_model_data_config
        assert (settings(fast), fast.num_classes) == (settings(model), model.num_classes)
