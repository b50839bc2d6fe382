"""Reading published 4-bit checkpoints into packed weights, with the values that they have.

transformers loads the model from what this module hands it, so it still renames, joins and ties the weights.
"""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from sparse_kv.cache.io.identity import source_sums
from sparse_kv.ops.packed import GROUP, PackedWeight

Tensor = torch.Tensor
Parts = Mapping[str, Tensor]  # a weight's tensors, by the ends of their names

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of each of a word's eight values


class Codes(NamedTuple):
    """A matrix [..., rows, columns] of 4-bit codes, in groups of columns that share a scale and a zero point."""

    codes: Tensor  # uint8
    scales: Tensor  # [..., rows, groups]
    format: str
    zeros: Tensor | None = None  # like the scales, for Q4_Z
    groups: Tensor | None = None  # each column's, where they are not consecutive


def _nibbles(words: Tensor) -> Tensor:
    """Splits the last axis into 4-bit values, lowest first."""
    data = words.contiguous().view(torch.uint8)
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def _compressed_tensors(settings: Mapping[str, Any], parts: Parts) -> Codes:
    rows, columns = parts[".weight_shape"].tolist()
    codes, zeros = _nibbles(parts[".weight_packed"])[:, :columns], parts.get(".weight_zero_point")
    zeros = None if zeros is None else _nibbles(zeros.T).T[:rows]
    return Codes(codes, parts[".weight_scale"], "Q4_0" if zeros is None else "Q4_Z", zeros, parts.get(".weight_g_idx"))


def _gptq(settings: Mapping[str, Any], parts: Parts) -> Codes:
    codes, scales, groups = _nibbles(parts[".qweight"].T), parts[".scales"].T, parts.get(".g_idx")
    if settings.get("sym", True):
        return Codes(codes, scales, "Q4_0", None, groups)
    # The first format stores zero points less one.
    lowered = (settings.get("checkpoint_format") or settings.get("format")) != "gptq_v2"
    return Codes(codes, scales, "Q4_Z", (_nibbles(parts[".qzeros"]).T + lowered) & 15, groups)


def _awq(settings: Mapping[str, Any], parts: Parts) -> Codes:
    codes, zeros = (
        _nibbles(parts[x]).unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1).T for x in (".qweight", ".qzeros")
    )
    return Codes(codes, parts[".scales"].T, "Q4_Z", zeros)


def _mxfp4(settings: Mapping[str, Any], parts: Parts) -> Codes:
    return Codes(_nibbles(parts["_blocks"]).flatten(-2), torch.exp2(parts["_scales"].float() - 128), "MXFP4")


class Method(NamedTuple):
    """A way to store weights."""

    read: Callable[[Mapping[str, Any], Parts], Codes]
    parts: tuple[str, ...]  # every weight has the first
    experts: bool = False  # a weight has all of a layer's experts, and the model holds it transposed


METHODS = {
    "compressed-tensors": Method(
        _compressed_tensors, (".weight_packed", ".weight_scale", ".weight_shape", ".weight_zero_point", ".weight_g_idx")
    ),
    "gptq": Method(_gptq, (".qweight", ".scales", ".qzeros", ".g_idx")),
    "awq": Method(_awq, (".qweight", ".scales", ".qzeros")),
    "mxfp4": Method(_mxfp4, ("_blocks", "_scales"), experts=True),
}


def settings_of(config: Any) -> Mapping[str, Any] | None:
    """A config's quantization, if this module can read it. Any other is left to transformers and its libraries."""
    given = getattr(config, "quantization_config", None) or {}
    settings = given.to_dict() if hasattr(given, "to_dict") else given
    method = settings.get("quant_method")
    if method == "compressed-tensors":
        schemes = [*(settings.get("config_groups") or {}).values()]
        plain = settings.get("format") == "pack-quantized" and not settings.get("transform_config") and schemes
        return settings if plain and all(map(_is_four_bit_scheme, schemes)) else None
    if method not in ("gptq", "awq"):
        return settings if method == "mxfp4" else None
    layout = settings.get("checkpoint_format") or settings.get("version") or settings.get("format") or method
    # Rules by module may leave some out, and otherwise change their bits.
    uniform = all(rule.startswith("-:") for rule in settings.get("dynamic") or ())
    known = str(getattr(layout, "value", layout)).lower() in ("gptq", "gptq_v2", "awq", "gemm")
    return settings if settings.get("bits") == 4 and known and uniform and _whole(settings.get("group_size")) else None


def _is_four_bit_scheme(scheme: Mapping[str, Any]) -> bool:
    weights = scheme.get("weights") or {}
    integers = (weights.get("num_bits"), weights.get("type")) == (4, "int") and not scheme.get("input_activations")
    return integers and weights.get("strategy") in ("group", "channel") and _whole(weights.get("group_size"))


def _whole(group_size: int | None) -> bool:
    return group_size in (None, -1) or group_size % GROUP == 0  # type: ignore[operator]


class _Unread:
    """A weight that transformers takes for a safetensors slice. It is read when it is placed, and is not cast."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, _: Any) -> "_Unread":
        return self

    def to(self, **_: Any) -> Tensor:
        return self._read()


def state_dict(name: str, settings: Mapping[str, Any], dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Returns a checkpoint's weights, under the names that they would have without quantization."""
    method, slices = METHODS[settings["quant_method"]], dict[str, Any]()
    for path in _files(name):
        file = safe_open(path, "pt")
        slices |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118

    def read(key: str, parts: Mapping[str, Any]) -> PackedWeight:
        try:
            codes = method.read(settings, {end: x[...].to(device) for end, x in parts.items()})
            return _packed(codes, dtype, method.experts)
        except (KeyError, ValueError, IndexError) as error:
            raise ValueError(f"{key} of {name} is not as its quantization_config says: {error}") from None

    for stem in [key.removesuffix(method.parts[0]) for key in slices if key.endswith(method.parts[0])]:
        parts = {end: slices.pop(stem + end) for end in method.parts if stem + end in slices}
        key = stem if method.experts else f"{stem}.weight"
        slices[key] = _Unread(functools.partial(read, key, parts))
    return slices


def _files(name: str) -> list[Any]:
    index = cached_file(name, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False)
    names = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else {SAFE_WEIGHTS_NAME}
    return [cached_file(name, each) for each in sorted(names)]


def _packed(given: Codes, dtype: torch.dtype, transposed: bool) -> PackedWeight:
    """Lays codes out as csrc/base/format.h describes, with a copy of the scale for each of our groups."""
    codes, order, (columns, groups) = given.codes, None, (given.codes.shape[-1], given.scales.shape[-1])
    if columns % (groups * GROUP) or codes.shape[:-1] != given.scales.shape[:-1]:
        raise ValueError(f"it has {list(codes.shape)} codes for {list(given.scales.shape)} scales")
    consecutive = torch.arange(columns, device=codes.device) // (columns // groups)
    if given.groups is not None and not torch.equal(given.groups.long(), consecutive):
        ordered, order = given.groups.long().sort(stable=True)
        if not torch.equal(ordered, consecutive):
            raise ValueError("its groups differ in size")
        codes = codes[..., order]
    if not given.scales.half().isfinite().all():
        raise ValueError("it has scales that float16 cannot hold")
    low, high = codes.unflatten(-1, (-1, 2, GROUP // 2)).unbind(-2)
    scales, *zeros = (
        x.half().repeat_interleave(columns // groups // GROUP, -1).flatten().view(torch.uint8).view(*low.shape[:-1], 2)
        for x in (given.scales, given.zeros)
        if x is not None
    )
    rows = torch.cat([scales, low | high << 4, *zeros], -1).flatten(-2)
    packed = PackedWeight.of_rows(rows, given.format, columns, dtype, rows.device, transposed, order)
    packed.source_sums, packed.published = source_sums(rows), True
    return packed
