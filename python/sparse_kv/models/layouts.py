"""The ways in which published checkpoints store a quantized weight, each read into a packed one with its own values."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from sparse_kv.cache.io.identity import source_sums
from sparse_kv.models.quantization import Quantization
from sparse_kv.ops.packed import WEIGHT_FORMATS, PackedWeight

Tensor = torch.Tensor
Parts = Mapping[str, Tensor]  # a weight's tensors, by the ends of their names

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of each of a word's eight values
FP8_FACTOR = 256  # of our scale over the checkpoint's: csrc/base/weight_formats.h


class Target(NamedTuple):
    """The parameter that a weight becomes."""

    dtype: torch.dtype
    shape: tuple[int, ...] = ()  # if it is a stack of experts
    transposed: bool = False  # it is [experts, inputs, outputs]


def _compressed_tensors(quantization: Quantization, parts: Parts, target: Target) -> Tensor:
    codes = _nibbles(parts["_packed"])
    zeros = parts["_zero_point"] if quantization.needs_zero_points else parts.get("_zero_point")
    groups = parts["_g_idx"] if quantization.needs_order else parts.get("_g_idx")
    if "_shape" in parts:  # of one expert, or of all
        codes = codes[..., : int(parts["_shape"].flatten()[-1])]
    zeros = None if zeros is None else _nibbles(zeros.mT).mT[..., : codes.shape[-2], :]
    return _four_bits(quantization, codes, parts["_scale"], target, zeros, groups)


def _gptq(quantization: Quantization, parts: Parts, target: Target) -> Tensor:
    settings, codes, scales = quantization.settings, _nibbles(parts[".qweight"].T), parts[".scales"].T
    groups = parts[".g_idx"] if quantization.needs_order else parts.get(".g_idx")
    if settings.get("sym", True):
        if ".qzeros" in parts and len(parts[".qzeros"].unique()) > 1:
            raise ValueError("it is symmetric, and its zero points differ")
        return _four_bits(quantization, codes, scales, target, None, groups)
    # The first format stores zero points less one.
    lowered = (settings.get("checkpoint_format") or settings.get("format")) != "gptq_v2"
    zeros = (_nibbles(parts[".qzeros"]).T + lowered) & 15
    return _four_bits(quantization, codes, scales, target, zeros, groups)


def _awq(quantization: Quantization, parts: Parts, target: Target) -> Tensor:
    codes, zeros = (
        _nibbles(parts[x]).unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1).T for x in (".qweight", ".qzeros")
    )
    return _four_bits(quantization, codes, parts[".scales"].T, target, zeros)


def _mxfp4(quantization: Quantization, parts: Parts, target: Target) -> Tensor:
    codes, scales = _nibbles(parts["_blocks"]).flatten(-2), torch.exp2(parts["_scales"].float() - 128)
    return _four_bits(quantization, codes, scales, target)


def _fp8(quantization: Quantization, parts: Parts, target: Target) -> Tensor:
    """Reads E4M3 codes with a scale for each tensor, row or block. Despite its name, `_scale_inv` multiplies too."""
    codes, given = parts[""].view(torch.uint8), [parts[end] for end in ("_scale", "_scale_inv") if end in parts]
    if len(given) != 1 or not given[0].is_floating_point():
        raise ValueError("it needs one tensor of scales, in floats")
    scales, block = given[0].float(), quantization.block
    if scales.dim() == codes.dim() + 2:  # modelopt's blocks are [rows, 1, columns, 1]
        scales = scales.squeeze((-3, -1))
    if target.transposed or (codes.shape != target.shape and codes.mT.shape == target.shape):
        codes, scales, block = codes.mT, scales.mT if scales.dim() == codes.dim() else scales, block[::-1]
    if (codes | 128).max() == 255 or not (scales * FP8_FACTOR).isfinite().all():
        raise ValueError("it has values that are not finite")
    scales = scales.reshape(*scales.shape, *[1] * (codes.dim() - scales.dim()))
    scales, columns = _repeated(scales, -2, codes.shape[-2], block[0]), codes.shape[-1]
    group = WEIGHT_FORMATS["FP8"].group
    if columns % group or (scales.shape[-1] > 1 and block[1] % group) or scales.shape[-1] == columns:
        values = codes.view(torch.float8_e4m3fn).float() * _repeated(scales, -1, columns, block[1])
        return values.mT if target.transposed else values  # no group of ours would have one scale
    scales = _repeated(scales, -1, columns, block[1], group).expand(*codes.shape[:-1], -1) * FP8_FACTOR
    return _packed([_bytes(scales), codes.unflatten(-1, (-1, group))], "FP8", columns, target)


class Layout(NamedTuple):
    """A way to store a weight as several tensors, whose names differ in their ends."""

    read: Callable[[Quantization, Parts, Target], Tensor]
    ends: tuple[str, ...]  # the first is that of the codes
    dtypes: tuple[str, ...]  # of the codes, as safetensors names them
    parameter_end: str = ""


FP8 = Layout(_fp8, ("", "_scale", "_scale_inv"), ("F8_E4M3",))
LAYOUTS = {
    "compressed-tensors": [
        Layout(_compressed_tensors, ("_packed", "_scale", "_shape", "_zero_point", "_g_idx"), ("I32", "U32")),
        FP8,
    ],
    "gptq": [Layout(_gptq, (".qweight", ".scales", ".qzeros", ".g_idx"), ("I32", "U32"), ".weight")],
    "awq": [Layout(_awq, (".qweight", ".scales", ".qzeros"), ("I32", "U32"), ".weight")],
    "mxfp4": [Layout(_mxfp4, ("_blocks", "_scales"), ("U8",))],
    "fp8": [FP8],
    "modelopt": [FP8],
}


def _nibbles(words: Tensor) -> Tensor:
    """Splits the last axis into 4-bit values, lowest first."""
    data = words.contiguous().view(torch.uint8)
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def _bytes(values: Tensor) -> Tensor:
    """Adds an axis, with each value's bytes."""
    return values.contiguous().flatten().view(torch.uint8).view(*values.shape, -1)


def _repeated(scales: Tensor, axis: int, size: int, block: int, step: int = 1) -> Tensor:
    """Gives every `step`-th of an axis's `size` places its scale. They have one in all, one each, or one a block."""
    spans = {-(-size // block): block, size: 1, 1: size}
    if (count := scales.shape[axis]) not in spans:
        raise ValueError(f"it has {count} scales for {size} values, in blocks of {block}")
    return scales.index_select(axis, torch.arange(0, size, step, device=scales.device) // spans[count])


def _four_bits(
    quantization: Quantization,
    codes: Tensor,
    scales: Tensor,
    target: Target,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
) -> PackedWeight:
    """Packs codes [..., rows, columns], with a copy of the scale for each of our groups.

    `scales` and `zeros` are [..., rows, groups]. `groups` has each column's, where they are not consecutive.
    """
    format = "MXFP4" if quantization.method == "mxfp4" else "Q4_0" if zeros is None else "Q4_Z"
    order, group, columns, count = None, WEIGHT_FORMATS[format].group, codes.shape[-1], scales.shape[-1]
    sizes = [size for size in quantization.group_sizes if -(-columns // size) == count]  # the last may be short
    size = min(sizes, default=columns // count)
    if size % group or columns % group or size * count < columns or codes.shape[:-1] != scales.shape[:-1]:
        raise ValueError(f"it has {list(codes.shape)} codes for {list(scales.shape)} scales")
    consecutive = torch.arange(columns, device=codes.device) // size
    if groups is not None and not torch.equal(groups.long(), consecutive):
        ordered, order = groups.long().sort(stable=True)
        if not torch.equal(ordered, consecutive):
            raise ValueError("its groups differ in size")
        codes = codes[..., order]
    if not scales.half().isfinite().all():
        raise ValueError("it has scales that float16 cannot hold")
    low, high = codes.unflatten(-1, (-1, 2, group // 2)).unbind(-2)
    first, *last = (_bytes(x.half()[..., consecutive[::group]]) for x in (scales, zeros) if x is not None)
    return _packed([first, low | high << 4, *last], format, columns, target, order)


def _packed(
    fields: list[Tensor], format: str, columns: int, target: Target, order: Tensor | None = None
) -> PackedWeight:
    """Joins the fields of each group, [..., rows, groups, bytes], in the order of csrc/base/weight_formats.h."""
    rows = torch.cat(fields, -1).flatten(-2)
    packed = PackedWeight.of_rows(rows, format, columns, target.dtype, rows.device, target.transposed, order)
    packed.source_sums, packed.published = {} if format == "FP8" else source_sums(rows), True
    return packed
