"""Weights that are stored in fewer bits than the model computes in."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from sparse_kv.core import native
from sparse_kv.core.native import cpu
from sparse_kv.core.options import FORMAT_OF, FORMATS
from sparse_kv.ops import small

WEIGHT_FORMATS = cpu.WEIGHT_FORMATS  # the sizes in csrc/base/weight_formats.h, by name
SPAN = 128  # columns that a GPU loads together
# Values that the CPU packs at a time, and that a GPU reorders, or unpacks for a product with many tokens.
PACKED_VALUES, UNPACKED_VALUES = 1 << 22, 1 << 26
MANY_TOKENS = 2048  # fewer are a sign of short memory, and get smaller slabs
MAX_GATHERED = 65535  # the height of a CUDA grid
MATMULS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
GGML_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Our format for each of ggml's quantized types.
GGML_BLOCKS = {name.removesuffix("_GGML"): name for name, traits in WEIGHT_FORMATS.items() if traits.ggml}
GRIDDED = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
REORDERED = ("Q8_0", "Q4_0")  # ggml's types for which a GPU has an order of its own


class PackedWeight(torch.Tensor):
    """A weight [..., rows, columns] that is stored in one of the WEIGHT_FORMATS, and acts as a read-only parameter.

    It takes the place of the model's own parameter, so the model's code stays as it is. Products, `embedding` and
    indexing read the packed rows. Any other operation gets an unpacked copy.
    """

    stored: torch.Tensor  # [..., rows, a row in its format]: ggml's on the CPU, and csrc/cuda/layers.h's on a GPU
    format: str
    transposed: bool  # the model sees it as [..., columns, rows]
    order: torch.Tensor | None  # the model's column that each stored one is, if they differ
    chosen: torch.Tensor | None  # it stands for these of the stored experts
    source_sums: dict[torch.dtype, list[torch.Tensor]]  # of the checkpoint's tensors, to identify them
    published: bool  # the checkpoint was quantized already
    _columns: int
    _dtype: torch.dtype

    def __new__(
        cls,
        stored: torch.Tensor,
        format: str,
        columns: int,
        dtype: torch.dtype,
        transposed: bool = False,
        order: torch.Tensor | None = None,
        chosen: torch.Tensor | None = None,
    ) -> "PackedWeight":
        outer, rows = stored.shape[:-2] if chosen is None else chosen.shape, stored.shape[-2]
        size = (*outer, columns, rows) if transposed else (*outer, rows, columns)
        self = torch.Tensor._make_wrapper_subclass(cls, size, dtype=dtype, device=stored.device)
        self.stored, self.format, self.source_sums, self._is_param = stored, format, {}, True  # type: ignore[attr-defined]
        self.transposed, self.order, self.chosen, self.published = transposed, order, chosen, False
        self._columns, self._dtype = columns, dtype  # a tensor's own attributes would go through __torch_function__
        return self

    @classmethod
    def of(
        cls, weight: torch.Tensor, format: str, dtype: torch.dtype, device: torch.device, transposed: bool = False
    ) -> "PackedWeight":
        """Packs a weight a slab at a time. One that is in a 16-bit `format` already is not copied."""
        weight = weight.detach().mT if transposed else weight.detach()
        columns, traits = weight.shape[-1], WEIGHT_FORMATS[format]
        if not traits.group:
            stored = weight.to(next(key for key, name in FORMAT_OF.items() if name == format)).contiguous()
            return cls(stored, format, columns, dtype, transposed)
        rows = weight.reshape(-1, columns)
        packed = torch.empty(len(rows), columns // traits.block * traits.bytes, dtype=torch.uint8, device="cpu")
        step = max(1, PACKED_VALUES // columns)
        for source, target in zip(rows.split(step), packed.split(step), strict=True):
            values = source.cpu().float().contiguous()
            cpu.pack(native.torch_threads(), values.data_ptr(), FORMATS.index(format), _matrix(target, format, columns))
        return cls.of_rows(packed.unflatten(0, weight.shape[:-1]), format, columns, dtype, device, transposed)

    @classmethod
    def of_rows(
        cls,
        rows: torch.Tensor,
        format: str,
        columns: int,
        dtype: torch.dtype,
        device: torch.device,
        transposed: bool = False,
        order: torch.Tensor | None = None,
    ) -> "PackedWeight":
        """Takes quantized rows in the CPU's layout."""
        if device.type == "cuda":
            rows = _for_gpu(rows.flatten(0, -2), format, columns, device).unflatten(0, rows.shape[:-1])
        if format in GRIDDED:
            _grid(format, rows.device)  # now, since it cannot be copied while a CUDA graph is recorded
        return cls(rows, format, columns, dtype, transposed, order)

    def like(self, stored: torch.Tensor, chosen: torch.Tensor | None = None) -> "PackedWeight":
        """Wraps other rows of the same format."""
        return PackedWeight(stored, self.format, self._columns, self._dtype, self.transposed, self.order, chosen)

    def unpack(self, stored: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the values of some of the stored rows, or all as the model sees them."""
        if stored is None:
            values = self.unpack(self.stored if self.chosen is None else self.stored[self.chosen])
            return values.mT if self.transposed else values
        values = self._unpack_as_stored(stored)
        return values if self.order is None else values[..., self.order.argsort()]

    def _unpack_as_stored(self, stored: torch.Tensor) -> torch.Tensor:
        stored = stored.contiguous()
        dtype = self._dtype if stored.is_cuda else torch.float32
        values = stored.new_empty((*stored.shape[:-1], self._columns), dtype=dtype)
        if values.numel():
            matrix = _matrix(stored, self.format, self._columns)
            native.launch("unpack", stored, matrix, values.data_ptr(), FORMATS.index(FORMAT_OF[dtype]))
        return values.to(self._dtype)

    def chunks(self, size: int) -> Iterator[torch.Tensor]:
        """Yields the stored rows' values, flat, `size` at a time."""
        rows, columns = self.stored.flatten(0, -2), self._columns
        for begin in range(0, len(rows) * columns, size):
            first, skipped = divmod(begin, columns)
            yield self.unpack(rows[first : (begin + size) // columns + 1]).flatten()[skipped : skipped + size]

    def linear(self, x: torch.Tensor) -> torch.Tensor:
        """Returns [..., columns] times the transposed rows."""
        stored, columns = self.stored, self._columns
        if x.shape[-1] != columns or x.device != stored.device or stored.dim() != 2 or x.requires_grad:
            return functional.linear(x, self.unpack(stored))
        tokens, size = x.numel() // columns, (*x.shape[:-1], len(stored))
        if not x.is_cuda:
            values, out = self._ordered(x).float().contiguous(), x.new_empty(size, dtype=torch.float32)
            matrix = _matrix(stored, self.format, columns, len(stored))
            native.launch("multiply", x, matrix, values.data_ptr(), tokens, out.data_ptr())
            return out.to(x.dtype)
        if 0 < tokens <= native.cuda().MAX_MULTIPLIED and x.element_size() == 2:
            return self._multiply(x, 0)
        return self._by_slabs(self._ordered(x).reshape(tokens, columns)).view(size)

    def _by_slabs(self, x: torch.Tensor) -> torch.Tensor:
        """Multiplies many tokens on a GPU. A large model has thousands of slabs, so the loop does little else."""
        values = UNPACKED_VALUES if len(x) >= MANY_TOKENS else UNPACKED_VALUES // 4
        stored, step = self.stored.contiguous(), max(1, values // self._columns // SPAN) * SPAN
        out, slab = (
            x.new_empty(len(x), len(stored)),
            x.new_empty(min(step, len(stored)), self._columns, dtype=self._dtype).T,
        )
        (address, _, *layout), format = (
            _matrix(stored, self.format, self._columns),
            FORMATS.index(FORMAT_OF[self._dtype]),
        )
        for index, target in enumerate(out.split(step, 1)):
            rows = target.shape[1]
            native.launch(
                "unpack", x, (address + index * step * stored.stride(0), rows, *layout), slab.data_ptr(), format
            )
            torch.mm(x, (slab if rows == step else slab[:, :rows]).to(x.dtype), out=target)
        return out

    def _ordered(self, x: torch.Tensor) -> torch.Tensor:
        if self.order is None:
            return x
        return x.index_select(-1, self.order) if (ordered := small.gather(x, self.order)) is None else ordered

    def _multiply(self, x: torch.Tensor, experts: int) -> torch.Tensor:
        """Multiplies on a GPU, by the one matrix, or each token by that of the expert listed at an address."""
        x, rows = self._ordered(x), self.stored.shape[-2]
        values = x if x.is_contiguous() and not x.data_ptr() % 16 else x.flatten().clone()
        out, format = x.new_empty((*x.shape[:-1], rows)), FORMATS.index(FORMAT_OF[x.dtype])
        matrix = _matrix(self.stored, self.format, self._columns, rows)
        native.launch("multiply", x, matrix, values.data_ptr(), out.numel() // rows, out.data_ptr(), format, experts)
        return out

    def _by_chosen(self, x: torch.Tensor) -> torch.Tensor | None:
        """Returns [tokens, 1, columns] times each token's expert, where a GPU can do that without a copy of them."""
        chosen = self.chosen
        if chosen is None or x.shape != (len(chosen), 1, self._columns) or x.element_size() != 2 or x.requires_grad:
            return None
        return self._multiply(x, chosen.data_ptr()) if 0 < len(chosen) <= MAX_GATHERED else None

    def _experts(self, index: torch.Tensor | int) -> "PackedWeight":
        lazy = isinstance(index, torch.Tensor) and index.is_cuda and index.dim() == 1 and index.dtype == torch.int64
        return self.like(self.stored, index.contiguous()) if lazy else self.like(self.stored[index])  # type: ignore[union-attr]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.format}, size={tuple(self.shape)}, dtype={self._dtype}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeight":
        return self  # nothing can change it

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out: torch.Tensor | None
        operands: list[Any] = [*args, None, None]
        first, second = operands[:2]
        if type(first) is not cls and type(second) is cls and not (kwargs and function is not functional.embedding):
            if function is functional.linear and not second.transposed and second.chosen is None:
                out = second.linear(first)
                return out if len(args) < 3 or args[2] is None else out + args[2]
            if function is functional.embedding and kwargs.get("max_norm") is None:
                return second.unpack(functional.embedding(first, second.stored))
            if function in MATMULS and second.transposed and second.stored.dim() == 2:
                return second.linear(first)
            if function is torch.bmm and second.transposed and (out := second._by_chosen(first)) is not None:
                return out
        elif type(first) is cls:
            if function is torch.bmm and not first.transposed and (out := first._by_chosen(second.mT)) is not None:
                return out.mT
            stack = first.stored.dim() == 3 and first.chosen is None
            if function is torch.Tensor.__getitem__ and stack and isinstance(second, int | torch.Tensor):
                return first._experts(second)
        if function in (torch.stack, torch.cat) and (joined := _joined(function, *args, **kwargs)) is not None:
            return joined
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


def from_ggml(
    type_name: str, data: torch.Tensor, columns: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Returns a PackedWeight of a GGUF tensor's bytes, [..., rows, row bytes]. On the CPU they are not copied.

    `type_name` is as in `gguf.GGMLQuantizationType`. Floats that no kernel of ours takes become a plain tensor of
    `dtype`: those for a GPU, and those whose columns are no multiple of 32.
    """
    if type_name not in GGML_FLOATS and type_name not in GGML_BLOCKS:
        raise ValueError(f"the type {type_name} is not supported; use one of {', '.join(GGML_FLOATS | GGML_BLOCKS)}")
    floats = GGML_FLOATS.get(type_name)
    reordered = device.type == "cuda" and type_name in REORDERED
    format = FORMAT_OF[floats] if floats else type_name if reordered else GGML_BLOCKS[type_name]
    traits = WEIGHT_FORMATS[format]
    if not floats and columns % traits.block:
        raise ValueError(f"columns is {columns}, and {type_name} needs a multiple of {traits.block}")
    size = columns * traits.bytes // traits.block
    if data.dtype != torch.uint8 or data.dim() < 2 or data.shape[-1] != size:
        raise ValueError(
            f"data is {data.dtype} {list(data.shape)}, and {columns} columns of {type_name} need rows of {size} bytes"
        )
    rows = data.contiguous()
    if floats and (device.type == "cuda" or columns % traits.block):
        return rows.view(floats).to(device, dtype)
    packed = PackedWeight.of_rows(rows.view(floats or torch.uint8), format, columns, dtype, device)
    packed.published = not floats
    return packed


def _joined(join: Any, parts: Any, dim: int = 0) -> PackedWeight | None:
    """Stacks or concatenates weights, as transformers does with experts' when it loads, if their rows stay whole."""
    if not all(type(x) is PackedWeight and not x.transposed and x.order is None and x.chosen is None for x in parts):
        return None
    if len({(x.format, x._columns) for x in parts}) > 1 or not 0 <= dim < parts[0].dim() - (join is torch.cat):
        return None
    joined = parts[0].like(join([x.stored for x in parts], dim))
    joined.source_sums = {key: [sums for x in parts for sums in x.source_sums[key]] for key in parts[0].source_sums}
    joined.published = parts[0].published
    return joined


def _matrix(stored: torch.Tensor, format: str, columns: int, rows: int = 0) -> tuple[int, int, int, int, int]:
    """Describes the first `rows` stored rows, or all, to a native module."""
    grid = _grid(format, stored.device).data_ptr() if format in GRIDDED else 0
    return stored.data_ptr(), rows or math.prod(stored.shape[:-1]), columns, WEIGHT_FORMATS[format].place, grid


@functools.cache
def _grid(format: str, device: torch.device) -> torch.Tensor:
    """Returns the table in which an i-quant looks up its weights, as signed bytes."""
    import gguf

    quant = getattr(gguf.quants, format)
    quant.init_grid()
    return torch.from_numpy(quant.grid.astype("int8")).to(device)


def _for_gpu(rows: torch.Tensor, format: str, columns: int, device: torch.device) -> torch.Tensor:
    """Copies the CPU's rows to a GPU, in the order that csrc/cuda/layers.h describes."""
    traits = WEIGHT_FORMATS[format]
    torch.cuda.empty_cache()  # or it might be cut from a larger block that was freed, and hold on to all of that
    whole = rows.to(device, copy=True) if traits.ggml else _reordered(rows, traits, columns, device)
    torch.cuda.current_stream(device).synchronize()  # a product starts on its weights ahead of earlier kernels
    return whole


def _reordered(rows: torch.Tensor, traits: "cpu.WeightTraits", columns: int, device: torch.device) -> torch.Tensor:
    """Sorts each row's fields by kind on a GPU, a slab at a time."""
    padding, step = -columns % SPAN // traits.block, max(1, UNPACKED_VALUES // columns)
    size = rows.shape[1] + padding * traits.bytes
    whole = torch.zeros(len(rows), size + -size % 32, dtype=torch.uint8, device=device)
    for source, target in zip(rows.split(step), whole.split(step), strict=True):
        blocks = functional.pad(source.to(device).unflatten(1, (-1, traits.bytes)), (0, 0, 0, padding))
        scales, codes, zeros = blocks.tensor_split([traits.scale_bytes, traits.scale_bytes + traits.code_bytes], 2)
        codes = codes.reshape(len(source), -1, 4, 4, 4).transpose(2, 3)
        target[:, :size] = torch.cat([x.flatten(1) for x in (codes, scales, zeros)], 1)
    return whole
