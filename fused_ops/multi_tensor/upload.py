"""Puts small host arrays on a device, without waiting for it.

An array is never written after its upload, and is used on one stream only, so a queued launch always sees its own.
"""

import functools
import threading
import types

import torch

from fused_ops.backends import has_streams
from fused_ops.errors import ArgumentError

_RESERVE_BYTES = 2**20
_HOST = torch.device("cpu")


class _PinnedReserve:
    """Keeps pinned memory for arrays that a graph captures.

    A replay copies the array from the host again, so those bytes must stay as they are for the life of the process.
    Memory cannot be pinned during a capture, so ordinary uploads keep some in reserve.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._captured: list[torch.Tensor] = []

    def top_up(self, array_bytes: int) -> None:
        wanted = max(_RESERVE_BYTES, 16 * array_bytes)
        if self._free.numel() < wanted // 2:
            with self._lock, torch.inference_mode(False):
                self._free = torch.empty(wanted, dtype=torch.uint8, device="cpu").pin_memory()

    def keep(self, host: torch.Tensor) -> torch.Tensor:
        size = host.numel() * host.element_size()
        with self._lock:
            if self._free.numel() < size:
                raise RuntimeError("fused_ops: run the same step once outside the graph, just before capturing it")
            kept, self._free = self._free[:size].view(host.dtype), self._free[-(-size // 16) * 16 :]
            self._captured.append(kept)
        return kept.copy_(host)


_reserve = _PinnedReserve()


def _on_host(content: bytes, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=dtype)


def refuse_capture(name: str, device: torch.device) -> None:
    """Call this before reading a CPU tensor: every replay of a graph would see the value that it has now."""
    if has_streams(device) and torch.get_device_module(device).is_current_stream_capturing():
        raise ArgumentError(f"{name} is on the CPU while a graph is being captured; expected a tensor on {device}")


class Upload:
    """Holds an array, and its copy on the device for each stream that has used it."""

    def __init__(self, content: bytes, dtype: torch.dtype, device: torch.device) -> None:
        self.content, self._dtype, self._device = content, dtype, device
        self._module = torch.get_device_module(device) if has_streams(device) else None
        self._copies: dict[int | None, torch.Tensor] = {}

    def tensor(self) -> torch.Tensor:
        """Returns the copy for the current stream."""
        if self._module is None:
            if None not in self._copies:
                host = _on_host(self.content, self._dtype)
                self._copies[None] = host if self._device == _HOST else host.to(self._device)
            return self._copies[None]
        if self._module.current_device() == self._device.index:  # asking costs less than switching
            return self._on_current_device(self._module)
        with self._module.device(self._device.index):
            return self._on_current_device(self._module)

    def _on_current_device(self, module: types.ModuleType) -> torch.Tensor:
        if module.is_current_stream_capturing():
            return _reserve.keep(_on_host(self.content, self._dtype)).to(self._device, non_blocking=True)
        _reserve.top_up(len(self.content))
        stream = module.current_stream().stream_id  # not the stream itself: hashing one of torch_npu's drains its queue
        copy = self._copies.get(stream)
        if copy is None:
            pinned = _on_host(self.content, self._dtype).pin_memory()
            copy = self._copies[stream] = pinned.to(self._device, non_blocking=True)
        return copy


upload_of = functools.lru_cache(maxsize=64)(Upload)  # so that equal arrays share their copies


def upload(content: bytes, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return upload_of(content, dtype, device).tensor()
