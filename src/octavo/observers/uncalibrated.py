"""Observers that need no calibration data."""

from typing import Any

from octavo.errors import OctavoError
from octavo.observers.base import Observer
from octavo.tensor.dtypes import QDType, qint8, qint16, quint8
from octavo.tensor.qparams import SMALLEST_SCALE, QParams, per_tensor_qparams


class FixedObserver(Observer):
    """Gives the same scale and zero point whatever it sees."""

    def __init__(
        self,
        *,
        scale: float,
        zero_point: int,
        dtype: QDType = quint8,
        quant_min: int | None = None,
        quant_max: int | None = None,
    ) -> None:
        super().__init__(dtype=dtype, quant_min=quant_min, quant_max=quant_max)
        self.scale, self.zero_point = scale, zero_point
        params = self._usual_qparams()
        self.scale, self.zero_point = float(params.scale), int(params.zero_point)
        self.eps = self.scale

    @property
    def known_scale(self) -> float:
        return self.scale

    @property
    def known_zero_point(self) -> int:
        return self.zero_point

    def _usual_qparams(self) -> QParams:
        return per_tensor_qparams(
            self.scale, self.zero_point, self.dtype, self.quant_min, self.quant_max
        )


class DynamicObserver(Observer):
    """Asks for a symmetric scale for each row of a Linear's input, chosen as the model runs."""

    def __init__(self, *, dtype: QDType = qint8, quant_max: int | None = None) -> None:
        super().__init__(dtype=dtype, symmetric=True, quant_max=quant_max, eps=SMALLEST_SCALE)
        if self.dtype not in (qint8, qint16) or self.quant_max < 1:
            raise OctavoError(
                f"Dynamic rows are symmetric about 0, so {self.dtype} up to {self.quant_max} "
                "cannot hold them. Use qint8 or qint16 with a positive quant_max."
            )
        self.quant_min = -self.quant_max

    def observe(self, x: Any) -> None:
        pass

    def _usual_qparams(self) -> QParams:
        raise OctavoError("A DynamicObserver has no fixed parameters: each row gets its own.")
