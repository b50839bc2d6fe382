"""A checkpoint's safetensors files, and a quantized one's weights under the names that its model has for them.

transformers loads the model from what this module hands it, so it still renames, joins and ties the weights.
"""

import collections
import functools
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_files

from sparse_kv.models.layouts import LAYOUTS, Layout, Target
from sparse_kv.models.packing import is_transposed
from sparse_kv.models.quantization import INSTEAD, Quantization, optional_file
from sparse_kv.ops.packed import PackedWeight

HALF_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
# One expert's weight: the experts' module, the expert's number and the projection.
EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.(\w+)\.")
# The projections that each of transformers' stacks of experts is made of.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


def tensors(name: str) -> dict[str, Any]:
    """Returns a folder's or a repository's tensors as safetensors' slices, unread. There are none in other files."""
    if single := optional_file(name, SAFE_WEIGHTS_NAME):
        paths = [single]
    elif index := optional_file(name, SAFE_WEIGHTS_INDEX_NAME):
        paths = cached_files(name, sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values())))
    else:
        paths = []
    files = (safe_open(path, "pt") for path in paths)
    return {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118


def matrix_dtype(name: str) -> torch.dtype:
    """Returns the 16-bit dtype that all the matrices in a checkpoint's safetensors files have, or else float32."""
    found = {x.get_dtype() for x in tensors(name).values() if len(x.get_shape()) == 2 and "F" in x.get_dtype()}
    return HALF_DTYPES.get(found.pop(), torch.float32) if len(found) == 1 else torch.float32


def float32_vectors(name: str) -> list[torch.Tensor]:
    """Returns the vectors that a checkpoint has in float32, as 16-bit ones have their decay rates."""
    return [x[...].clone() for x in tensors(name).values() if x.get_dtype() == "F32" and len(x.get_shape()) == 1]


class Unread:
    """A weight that transformers takes for a safetensors slice. It is read when it is placed, and stays packed."""

    def __init__(self, read: Callable[[], torch.Tensor]) -> None:
        self._read = read

    def __getitem__(self, _: Any) -> "Unread":
        return self

    def to(self, **where: Any) -> torch.Tensor:
        weight = self._read()
        return weight if isinstance(weight, PackedWeight) else weight.to(**where).contiguous()


def state_dict(
    name: str, quantization: Quantization, empty: torch.nn.Module, dtype: torch.dtype, device: torch.device
) -> dict[str, Any]:
    """Returns a quantized checkpoint's weights, unread, for a model like `empty`."""
    if not (weights := tensors(name)):
        raise OSError(f"{name} is quantized with {quantization}, and has no {SAFE_WEIGHTS_NAME} or index of such files")
    stacks = {
        _from_layer(f"{path}.{own}"): Target(dtype, tuple(x.shape), is_transposed(module))
        for path, module in empty.named_modules()
        for own, x in module.named_parameters(recurse=False)
        if x.dim() == 3
    }

    def read(key: str, layout: Layout, slices: Mapping[str, Any]) -> torch.Tensor:
        parts = {end: x[...].to(device) for end, x in slices.items()}
        try:
            return layout.read(quantization, parts, stacks.get(_from_layer(key), Target(dtype)))
        except torch.OutOfMemoryError:
            raise
        except (KeyError, ValueError, IndexError, RuntimeError) as error:
            cause = f"it lacks its {error.args[0][1:]}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{key} of {name} is not as its quantization_config says, for {quantization}: {cause}; {INSTEAD}"
            ) from None

    found = [
        (key.removesuffix(layout.ends[0]), layout)
        for key, x in weights.items()
        for layout in LAYOUTS[quantization.method]
        if key.endswith(layout.ends[0]) and x.get_dtype() in layout.dtypes
    ]
    for stem, layout in found:
        key = stem + layout.parameter_end
        slices = {end: weights.pop(stem + end) for end in layout.ends if stem + end in weights}
        weights[key] = Unread(functools.partial(read, key, layout, slices))
    _stack_experts(weights, stacks, device)
    return weights


def _stack_experts(weights: dict[str, Any], stacks: Mapping[str, Target], device: torch.device) -> None:
    """Joins the experts that a quantizer has split. transformers does so only if the original had them split too."""

    def stack(projections: list[list[Any]]) -> torch.Tensor:
        return torch.cat([torch.stack([x[...].to(device=device) for x in each]) for each in projections], 1)

    for module, count in _expert_counts(weights).items():
        for own, projections in STACKS.items():
            keys = [[f"{module}.{expert}.{each}.weight" for expert in range(count)] for each in projections]
            target = stacks.get(_from_layer(f"{module}.{own}"))
            if target and not target.transposed and all(key in weights for each in keys for key in each):
                parts = [[weights.pop(key) for key in each] for each in keys]
                weights[f"{module}.{own}"] = Unread(functools.partial(stack, parts))


def absent_experts(weights: Mapping[str, Any]) -> list[str]:
    """Returns the projections that some of a layer's experts have, and others lack."""
    found, counts = {match.groups() for match in map(EXPERT.match, weights) if match}, _expert_counts(weights)
    kinds = {(module, projection) for module, _, projection in found}
    wanted = {(module, str(expert), projection) for module, projection in kinds for expert in range(counts[module])}
    return [".".join(each) for each in wanted - found]


def _expert_counts(weights: Mapping[str, Any]) -> dict[str, int]:
    counts = collections.defaultdict[str, int](int)
    for match in filter(None, map(EXPERT.match, weights)):
        counts[match[1]] = max(counts[match[1]], min(int(match[2]) + 1, len(weights)))
    return counts


def _from_layer(key: str) -> str:
    """Returns a name from its layer's number on. What comes before differs between a checkpoint and its model."""
    return re.sub(r"^.*?\.(?=\d+\.)", "", key)
