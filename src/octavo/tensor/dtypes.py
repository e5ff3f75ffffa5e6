"""The quantized dtypes."""

from enum import Enum

import numpy as np

from octavo.errors import OctavoError


class QDType(Enum):
    """A quantized dtype. Its value is the name of the integer type that stores it."""

    quint8 = "uint8"
    qint8 = "int8"
    qint16 = "int16"
    qint32 = "int32"

    def __init__(self, storage: str) -> None:
        self.storage = np.dtype(storage)
        self.bits = 8 * self.storage.itemsize
        self.min = int(np.iinfo(storage).min)
        self.max = int(np.iinfo(storage).max)

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__
    __hash__ = object.__hash__  # Enum's own is written in Python, and slow.


quint8 = QDType.quint8
qint8 = QDType.qint8
qint16 = QDType.qint16
qint32 = QDType.qint32

_BY_NAME = {name: dtype for dtype in QDType for name in (dtype.name, dtype.value)}


def as_qdtype(dtype: object) -> QDType:
    """Accept one of ours, its name, or the torch or NumPy dtype of that name or storage."""
    if isinstance(dtype, QDType):
        return dtype
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in _BY_NAME:
        raise OctavoError(
            f"{dtype!r} is not a quantized dtype. Use octavo.quint8, qint8, qint16 or qint32."
        )
    return _BY_NAME[name]
