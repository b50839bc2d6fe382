"""Weights that are stored in fewer bits than the model computes in."""

import math
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from sparse_kv.core import native
from sparse_kv.core.native import cpu
from sparse_kv.core.options import FORMAT_OF, FORMATS, QUANTIZED

GROUP = 32  # columns that share a scale
SPAN = 128  # columns that a GPU loads together
CODE_BYTES = {"Q8_0": 32, "Q4_0": 16}  # of a group
# Values that the CPU packs at a time, and that a GPU unpacks for a product with many tokens.
PACKED_VALUES, UNPACKED_VALUES = 1 << 22, 1 << 27


class PackedWeight(torch.Tensor):
    """A read-only parameter [..., rows, columns] that takes a model's own weight's place, so its code stays as it is.

    `linear`, `embedding` and indexing read the packed rows. Any other operation gets an unpacked copy.
    """

    stored: torch.Tensor  # [..., rows, a row in its format]: ggml's on the CPU, and csrc/cuda/layers.h's on a GPU
    format: str
    source_sums: dict[torch.dtype, list[torch.Tensor]]  # of the weights before they were quantized, to identify them
    _columns: int
    _dtype: torch.dtype

    def __new__(cls, stored: torch.Tensor, format: str, columns: int, dtype: torch.dtype) -> "PackedWeight":
        size = (*stored.shape[:-1], columns)
        self = torch.Tensor._make_wrapper_subclass(cls, size, dtype=dtype, device=stored.device)
        self.stored, self.format, self.source_sums, self._is_param = stored, format, {}, True  # type: ignore[attr-defined]
        self._columns, self._dtype = columns, dtype  # a tensor's own attributes would go through __torch_function__
        return self

    @classmethod
    def of(cls, weight: torch.Tensor, format: str, dtype: torch.dtype, device: torch.device) -> "PackedWeight":
        """Packs a weight a slab at a time. One that is in a 16-bit `format` already is not copied."""
        weight, columns = weight.detach(), weight.shape[-1]
        if format not in QUANTIZED:
            stored = weight.to(next(key for key, name in FORMAT_OF.items() if name == format)).contiguous()
            return cls(stored, format, columns, dtype)
        rows = weight.reshape(-1, columns)
        packed = torch.empty(len(rows), columns // GROUP * (2 + CODE_BYTES[format]), dtype=torch.uint8, device="cpu")
        step = max(1, PACKED_VALUES // columns)
        for source, target in zip(rows.split(step), packed.split(step), strict=True):
            values = source.cpu().float().contiguous()
            cpu.pack(native.torch_threads(), values.data_ptr(), _matrix(target, format, columns))
        stored = packed if device.type == "cpu" else _for_gpu(packed.to(device), format)
        return cls(stored.unflatten(0, weight.shape[:-1]), format, columns, dtype)

    def like(self, stored: torch.Tensor) -> "PackedWeight":
        """Wraps other rows of the same format."""
        return PackedWeight(stored, self.format, self._columns, self._dtype)

    def unpack(self, stored: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the values of some of the stored rows, or of all."""
        stored = (self.stored if stored is None else stored).contiguous()
        dtype = self._dtype if stored.is_cuda else torch.float32
        values = stored.new_empty((*stored.shape[:-1], self._columns), dtype=dtype)
        if values.numel():
            matrix = _matrix(stored, self.format, self._columns)
            native.launch("unpack", stored, matrix, values.data_ptr(), FORMATS.index(FORMAT_OF[dtype]))
        return values.to(self._dtype)

    def linear(self, x: torch.Tensor) -> torch.Tensor:
        """Returns [..., columns] times the transposed weights."""
        stored, columns = self.stored, self._columns
        if x.shape[-1] != columns or x.device != stored.device or stored.dim() != 2 or x.requires_grad:
            return functional.linear(x, self.unpack())
        tokens, size = x.numel() // columns, (*x.shape[:-1], len(stored))
        matrix = stored.data_ptr(), len(stored), columns, FORMATS.index(self.format)
        if not x.is_cuda:
            values, out = x.float().contiguous(), x.new_empty(size, dtype=torch.float32)
            cpu.multiply(native.torch_threads(), matrix, values.data_ptr(), tokens, out.data_ptr())
            return out.to(x.dtype)
        if 0 < tokens <= native.cuda().MAX_MULTIPLIED and x.element_size() == 2:
            values, out = x if x.is_contiguous() and not x.data_ptr() % 8 else x.flatten().clone(), x.new_empty(size)
            native.launch(
                "multiply", x, matrix, values.data_ptr(), tokens, out.data_ptr(), FORMATS.index(FORMAT_OF[x.dtype])
            )
            return out
        out, step = x.new_empty(size), max(1, UNPACKED_VALUES // columns)
        for rows, target in zip(stored.split(step), out.view(tokens, len(stored)).split(step, 1), strict=True):
            torch.mm(x.reshape(tokens, columns), self.unpack(rows).to(x.dtype).T, out=target)
        return out

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.format}, size={tuple(self.shape)}, dtype={self._dtype}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        return self  # nothing can change it

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.linear and not kwargs and type(args[0]) is not cls and type(args[1]) is cls:
            out = args[1].linear(args[0])
            return out if len(args) < 3 or args[2] is None else out + args[2]
        if function is functional.embedding and kwargs.get("max_norm") is None:
            return args[1].unpack(functional.embedding(args[0], args[1].stored))
        indexed = (
            function is torch.Tensor.__getitem__ and type(args[0]) is cls and isinstance(args[1], int | torch.Tensor)
        )
        if indexed and args[0].stored.dim() == 3:  # some of the experts
            return args[0].like(args[0].stored[args[1]])
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(
                "packed weights cannot be changed; load the model with an explicit dtype, and unquantized"
            )
        args, kwargs = tree_map_only(cls, cls.unpack, (args, kwargs or {}))
        return function(*args, **kwargs)


def _matrix(stored: torch.Tensor, format: str, columns: int) -> tuple[int, int, int, int]:
    return stored.data_ptr(), math.prod(stored.shape[:-1]), columns, FORMATS.index(format)


def _for_gpu(rows: torch.Tensor, format: str) -> torch.Tensor:
    """Reorders ggml's rows as csrc/cuda/layers.h describes."""
    groups = rows.view(len(rows), -1, 2 + CODE_BYTES[format])
    groups = functional.pad(groups, (0, 0, 0, -groups.shape[1] % (SPAN // GROUP)))
    codes = groups[:, :, 2:].reshape(len(rows), -1, 4, 4, 4).transpose(2, 3)
    whole = torch.cat([codes.flatten(1), groups[:, :, :2].flatten(1)], 1)
    whole = functional.pad(whole, (0, -whole.shape[1] % 32))
    torch.cuda.current_stream(rows.device).synchronize()  # a product starts on its weights ahead of earlier kernels
    return whole
