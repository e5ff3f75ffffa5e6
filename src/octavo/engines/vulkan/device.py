"""An open adapter: its memory, its compiled shaders and its queue."""

import atexit
import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from octavo.engines.vulkan.adapters import Adapter, choose_adapter, refuse_after_fork
from octavo.engines.vulkan.bindings import TEXTURE_WIDTH, Form, Source
from octavo.errors import OctavoError

_ROW_BYTES = 16 * TEXTURE_WIDTH
_RUN_BYTES = 32  # A run of int64, which a thread may write past the end of a tensor.
_MOST_BYTES = 2**31 - 2**20  # Shaders count in i32.
_MOST_QUEUED = 2**29  # Queued work holds its memory, so a caller may run only so far ahead.
_MOST_UNSTAGED = 2**20
_STORAGE = "STORAGE|COPY_SRC|COPY_DST"
_LAYOUTS: dict[str, dict[str, Any]] = {
    "parameters": {"buffer": {"type": "uniform", "has_dynamic_offset": True}},
    "read": {"buffer": {"type": "read-only-storage"}},
    "write": {"buffer": {"type": "storage"}},
    "texture": {"texture": {"sample_type": "sint"}},
}
_opening = threading.Lock()


class OutOfMemory(OctavoError):
    pass


class Pipeline(NamedTuple):
    handle: Any
    layout: Any


class Texture(NamedTuple):
    handle: Any
    view: Any
    size: int


def open_device(name: str) -> "Device":
    refuse_after_fork()
    with _opening:
        return _open(choose_adapter(name))


@functools.cache
def _open(adapter: Adapter) -> "Device":
    return Device(adapter)


def padded(size: int) -> int:
    """What a tensor of `size` bytes takes. It is never 0, and past one row it is whole rows."""
    unit = _ROW_BYTES if size > _ROW_BYTES else _RUN_BYTES
    return max(1, -(-size // unit)) * unit


class Device:
    """Buffers are never destroyed by hand: wgpu frees each once no queued work uses it."""

    def __init__(self, adapter: Adapter) -> None:
        import wgpu

        self.adapter, self._errors = adapter, (wgpu.GPUError, RuntimeError)
        if "shader-int64" not in adapter.handle.features:
            raise OctavoError(
                f"{adapter.name} has no 64-bit integers in shaders, which the Vulkan engine needs. "
                'Choose another adapter from `octavo devices`, or use device="cpu".'
            )
        features = sorted({"shader-int64", "timestamp-query"} & adapter.handle.features)
        self._lock = threading.RLock()
        with self.in_use():
            self.handle = adapter.handle.request_device_sync(required_features=features)
        # It is never freed: that waits for the driver's threads, which a forked child lacks.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.handle))
        limits = self.limits = dict(self.handle.limits)
        self.most_bytes = min(limits["max-buffer-size"], _MOST_BYTES) // _ROW_BYTES * _ROW_BYTES
        self.pipelines: dict[Source, Pipeline] = {}
        self._queued_bytes = 0
        atexit.register(self._finish_at_exit)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """One thread at a time, and wgpu's errors as ours."""
        refuse_after_fork()
        try:
            with self._lock:
                yield
        except OctavoError:
            raise
        except self._errors as error:
            if "not enough memory" in str(error).lower() or "OutOfMemory" in type(error).__name__:
                raise OutOfMemory(
                    f"{self.adapter.name} is out of memory. Use smaller batches, or free other "
                    "models and tensors."
                ) from error
            raise OctavoError(
                f"{self.adapter.name} failed: {' '.join(str(error).split())[:400]}. "
                'Start the program again, or use device="cpu".'
            ) from error

    def form(self, size: int, prefers_texture: bool) -> Form:
        """How a shader reaches a tensor of `size` bytes."""
        size, most = padded(size), self.limits["max-storage-buffer-binding-size"]
        if prefers_texture and size < _ROW_BYTES * self.limits["max-texture-dimension-2d"]:
            return Form(is_texture=True)
        page = 1 << (most.bit_length() - 1)
        return Form() if size <= most else Form(False, -(-size // page), page)

    def pipeline(self, source: Source) -> Pipeline:
        if source not in self.pipelines:
            entries = [
                {"binding": number, "visibility": "COMPUTE", **_LAYOUTS[kind]}
                for number, kind in enumerate(source.bindings)
            ]
            layout = self.handle.create_bind_group_layout(entries=entries)
            handle = self.handle.create_compute_pipeline(
                layout=self.handle.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": self.handle.create_shader_module(code=source.text)},
            )
            self.pipelines[source] = Pipeline(handle, layout)
        return self.pipelines[source]

    def check_size(self, size: int) -> None:
        if size > self.most_bytes:
            raise OctavoError(
                f"A tensor of {size / 2**20:,.0f} MiB is too large for {self.adapter.name}, which "
                f'takes {self.most_bytes >> 20:,} MiB. Use smaller inputs, or device="cpu".'
            )

    def buffer(self, size: int, usage: str = _STORAGE, is_mapped: bool = False) -> Any:
        self.check_size(size)
        self._queued_bytes += padded(size)
        return self.handle.create_buffer(
            size=padded(size), usage=usage, mapped_at_creation=is_mapped
        )

    def texture(self, size: int) -> Texture:
        """Its sides are odd: lavapipe compiles a shader again when one becomes a power of two."""
        sides = [max(3, side | 1) for side in _extent(size)[:2]]
        handle = self.handle.create_texture(
            size=(*sides, 1), format="rgba32sint", usage="TEXTURE_BINDING|COPY_DST"
        )
        return Texture(handle, handle.create_view(), padded(size))

    def write(self, encoder: Any, buffer: Any, array: np.ndarray) -> None:
        """A large array is staged here: if wgpu's own staging does not fit, the device is lost."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        size = -(-len(data) // 4) * 4  # wgpu moves whole words only.
        if size > _MOST_UNSTAGED:
            stage = self.buffer(size, "MAP_WRITE|COPY_SRC", is_mapped=True)
            stage.write_mapped(data)
            stage.unmap()
            encoder.copy_buffer_to_buffer(stage, 0, buffer, 0, size)
        elif size:
            self.handle.queue.write_buffer(buffer, 0, data.tobytes().ljust(size, b"\0"))

    def upload(self, array: np.ndarray, encoder: Any) -> Any:
        buffer = self.buffer(array.nbytes)
        self.write(encoder, buffer, array)
        return buffer

    def uniform(self, words: np.ndarray) -> Any:
        buffer = self.buffer(words.nbytes, "UNIFORM", is_mapped=True)
        if words.size:
            buffer.write_mapped(words)
        buffer.unmap()
        return buffer

    def encoder(self) -> Any:
        return self.handle.create_command_encoder()

    def submit(self, encoder: Any, reads: Sequence[tuple[Any, np.ndarray]] = ()) -> None:
        """Queue the work. With `reads`, wait for it and fill each array from its buffer.

        Each read has a new staging buffer: one left mapped by Ctrl-C would abort the next submit.
        """
        stages = [(self.buffer(x.nbytes, "MAP_READ|COPY_DST"), b, x) for b, x in reads if x.size]
        for stage, buffer, _ in stages:
            encoder.copy_buffer_to_buffer(buffer, 0, stage, 0, stage.size)
        self.handle.queue.submit([encoder.finish()])
        if stages:
            self._wait([stage.map_async("READ_NOSYNC") for stage, _, _ in stages])
        elif self._queued_bytes > _MOST_QUEUED:
            self.finish()
        for stage, _, array in stages:
            data = np.frombuffer(stage.read_mapped(copy=False), np.uint8, array.nbytes)
            array.reshape(-1).view(np.uint8)[:] = data
            del data
            stage.unmap()

    def finish(self) -> None:
        """Waits until all the queued work is done."""
        self._wait([self.handle.queue.on_submitted_work_done_async()])

    def _wait(self, promises: Sequence[Any]) -> None:
        for promise in promises:
            promise.sync_wait()
        self._queued_bytes = 0

    def _finish_at_exit(self) -> None:
        """A software driver's threads must not be at work while its library is unloaded."""
        with contextlib.suppress(OctavoError), self.in_use():
            self.finish()


def copy_to_texture(encoder: Any, buffer: Any, texture: Texture, size: int) -> None:
    source = {"buffer": buffer, "bytes_per_row": _ROW_BYTES}
    encoder.copy_buffer_to_texture(source, {"texture": texture.handle}, _extent(size))


def _extent(size: int) -> tuple[int, int, int]:
    return min(padded(size), _ROW_BYTES) // 16, -(-padded(size) // _ROW_BYTES), 1
