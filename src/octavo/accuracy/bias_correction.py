"""Taking the mean error of a layer's rounded weights out of its bias."""

from torch import Tensor

from octavo.accuracy.products import Product


def correct_bias(product: Product, exact_bias: Tensor | None) -> None:
    """Set the bias for the layer's present precision. `exact_bias` is the one it had in float."""
    layer = product.layer
    if layer.fixed or not product.takes_bias:
        return
    offsets = product.sensitivity.new_zeros(product.sensitivity.numel())
    if layer.precision != "float":
        errors = product.rounding_errors(layer.quantized_weight())
        offsets = -(errors @ product.mean_input().mT).flatten()
    layer.set_bias(offsets if exact_bias is None else exact_bias + offsets)
