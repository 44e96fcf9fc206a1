"""Pickles in which equal tensors give equal bytes, and quickly. torch's own hold memory addresses."""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any

MOST_BYTES = 64 << 20  # a rank and its partner hold several versions of each


def pickled(value: object) -> bytes:
    file = _SmallFile()
    _Pickler(file).dump(value)
    return file.getvalue()


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"a part of it is over {MOST_BYTES >> 20} MiB, too much to copy in each step")


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        _check_size(self.tell() + memoryview(data).nbytes)
        return super().write(data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules["torch"]
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_quantized:
            return NotImplemented
        _check_size(value.nbytes)
        flat = value.detach().cpu().contiguous().view(-1).view(torch.uint8)
        return _tensor, (flat.numpy().tobytes(), str(value.dtype).removeprefix("torch."), tuple(value.shape))


def _tensor(content: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    torch = sys.modules["torch"]
    if not content:
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    return torch.frombuffer(bytearray(content), dtype=getattr(torch, dtype)).view(shape)
