"""A GGUF file's tensors as the weights of a transformers model. Matrices stay in their blocks."""

import functools
import itertools
import logging
import re
from typing import Any

import gguf
import torch

from sparse_kv.cache.io.identity import source_sums
from sparse_kv.core.checks import CPU
from sparse_kv.models import completeness
from sparse_kv.models.checkpoints import Unread
from sparse_kv.models.embeddings import move_to_host
from sparse_kv.models.gguf.config import EMBEDDINGS, ROPE_FACTORS
from sparse_kv.models.gguf.file import GgufFile
from sparse_kv.models.packing import is_packable, is_transposed
from sparse_kv.ops.packed import GGML_BLOCKS, GGML_FLOATS, PackedWeight, from_ggml

logger = logging.getLogger("sparse_kv")

COMMON_TYPE = "Q8_0"  # of a weight whose tensors differ in type, since a product reads only one
ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
IN_LAYER = re.compile(r"blk\.(\d{1,5})\.(\w+)\..*")  # a tensor's layer, and its role there
# The tensors of a layer's weight, by the end of its name, where gguf's own table has another name or none.
SOURCES = {
    "experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    "experts.gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
    "experts.down_proj": ("ffn_down_exps.weight",),
    "experts.down_proj_bias": ("ffn_down_exps.bias",),
    "shared_mlp.input_linear.weight": ("ffn_gate_shexp.weight", "ffn_up_shexp.weight"),
    "shared_mlp.output_linear.weight": ("ffn_down_shexp.weight",),
    "router.weight": ("ffn_gate_inp.weight",),
    "router.scale": ("ffn_gate_inp.scale",),
    "router.per_expert_scale": ("ffn_down_exps.scale",),
    "feed_forward.expert_bias": ("exp_probs_b.bias",),
    "dt_bias": ("ssm_dt.bias",),
    "A_log": ("ssm_a",),
    "mamba.D": ("ssm_d",),
}
# Tensors that a file may hold as one, each below the last, and that transformers keeps apart.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# Architectures whose queries and keys have each rotary pair side by side. transformers keeps them half a head apart.
PAIRED = ("llama", "mistral3", "granite", "granitehybrid", "granitemoe", "smollm3")
# Those whose norms have 1 added, which transformers adds when it computes.
SHIFTED = ("gemma3", "qwen35", "qwen35moe")
# Qwen3.5's weights that have a part for each value head, at the end of their first dimension.
BY_VALUE_HEAD = re.compile(r"linear_attn\.(?:(in_proj_qkv|in_proj_z|conv1d)|in_proj_[ab]|A_log|dt_bias)\b")


class Weights:
    """Matches a file's tensors with a model's weights, and refuses a file that does not fill the model exactly."""

    def __init__(self, file: GgufFile, empty: Any, dtype: torch.dtype, device: torch.device) -> None:
        """`empty` is the model on the meta device."""
        self._file, self._empty, self._config, self._dtype, self._device = file, empty, empty.config, dtype, device
        self._names = gguf.get_tensor_name_map(ARCHITECTURES[file.architecture], self._config.num_hidden_layers)
        self._own = empty.state_dict()
        if self._config.tie_word_embeddings:
            del self._own["lm_head.weight"]
        self._sources = {key: self._sources_of(key) for key in self._own}
        wanted = {name: self._stored_shape(key) for key, names in self._sources.items() for name in names}
        self._split_fused(wanted)
        self._check_complete(wanted)
        self._check_types()

    @property
    def size(self) -> int:
        """The bytes that the weights take in their types."""
        return sum(self._bytes_for(key, own.numel()) for key, own in self._own.items())

    def state_dict(self) -> dict[str, Any]:
        """Returns the model's weights, unread."""
        return {key: Unread(functools.partial(self._read, key)) for key in self._sources}

    def _sources_of(self, key: str) -> list[str]:
        """Returns the names of the tensors that make up a weight."""
        if layer := completeness.LAYER.search(key):
            fused = f"blk.{layer[1]}.ffn_gate_up_exps.weight"
            if key.endswith("experts.gate_up_proj") and fused in self._file.tensors:
                return [fused]
            for end, names in SOURCES.items():
                if key.endswith(f".{end}"):
                    shared = "_shexp" if getattr(self._config, "num_local_experts", 0) else ""  # or the only MLP
                    return [f"blk.{layer[1]}.{name.replace('_shexp', shared)}" for name in names]
        suffixes = ".weight", ".bias"
        return [self._names.get_name(key if key.endswith(suffixes) else f"{key}.weight", suffixes) or key]

    def _module(self, key: str) -> Any:
        return self._empty.get_submodule(key.rpartition(".")[0])

    def _stored_shape(self, key: str) -> list[int]:
        """Returns the shape of each of a weight's tensors. A file may leave out the dimensions of 1."""
        own = self._own[key]
        shape = list((own.mT if own.dim() == 3 and is_transposed(self._module(key)) else own).shape)
        shape[self._joined_along(key)] //= len(self._sources[key])
        return shape

    def _joined_along(self, key: str) -> int:
        return 1 if ".experts." in key else 0

    def _split_fused(self, wanted: dict[str, list[int]]) -> None:
        for name in self._file.tensors.keys() - wanted.keys():
            if (found := IN_LAYER.fullmatch(name)) and found[2] in FUSED:
                parts = [name.replace(found[2], part) for part in FUSED[found[2]]]
                if all(part in wanted and part not in self._file.tensors for part in parts):
                    self._file.split(name, {part: wanted[part][0] for part in parts})

    def _check_complete(self, wanted: dict[str, list[int]]) -> None:
        tensors = self._file.tensors
        misfits = [
            f"{name} as {list(tensors[name].shape[:8])} in place of {shape}"
            for name, shape in wanted.items()
            if name in tensors and [n for n in tensors[name].shape if n != 1] != [n for n in shape if n != 1]
        ]
        unused = [f"{name!r:.80}" for name in tensors.keys() - wanted.keys() if not self._is_harmless(name)]
        if cause := completeness.faults(wanted.keys() - tensors.keys(), unused, misfits):
            raise ValueError(
                f"{self._file.name} does not match its architecture, {self._file.architecture}: {cause}; download it "
                "again, or use the model that it was made from"
            )

    def _is_harmless(self, name: str) -> bool:
        """Returns whether a tensor is in the config already, in a draft head, or for keys that a layer borrows."""
        if not (found := IN_LAYER.fullmatch(name)):
            return name == ROPE_FACTORS
        layer, count = int(found[1]), self._config.num_hidden_layers
        if layer >= count:
            return layer < self._file.get(f"{self._file.architecture}.block_count", int)
        borrows = layer >= count - getattr(self._config, "num_kv_shared_layers", 0)
        return borrows and found[2] in ("attn_k", "attn_v", "attn_k_norm")

    def _check_types(self) -> None:
        """Refuses a type that has no kernel, before any tensor is read."""
        for name in itertools.chain(*self._sources.values()):
            if (kind := self._file.tensors[name].type) not in GGML_FLOATS | GGML_BLOCKS:
                raise self._file.refusal(f"has {name} in the type {kind}", "use a file of another type")
        if mixed := [key for key in self._sources if self._is_mixed(key)]:
            logger.warning(
                "%s has experts whose gate and up matrices differ in type. They are held in %s, which takes more "
                "memory: %s",
                *(self._file.name, COMMON_TYPE, ", ".join(self._sources[key][0] for key in mixed)),
            )

    def _is_mixed(self, key: str) -> bool:
        return len({self._file.tensors[name].type for name in self._sources[key]}) > 1

    def _type(self, key: str) -> str:
        return COMMON_TYPE if self._is_mixed(key) else self._file.tensors[self._sources[key][0]].type

    def _bytes_for(self, key: str, values: int) -> int:
        block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self._type(key)]]
        return values // block * size

    def _read(self, key: str) -> torch.Tensor:
        module, own, names = self._module(key), self._own[key], self._sources[key]
        kind, shape = self._type(key), self._stored_shape(key)
        transposed, order = own.dim() == 3 and is_transposed(module), self._column_order(key)
        if kind != "F32" and is_packable(module, key.rpartition(".")[2], own):
            rows = self._reordered(key, self._bytes(key, shape))
            weight = from_ggml(kind, rows, shape[-1], self._dtype, self._device)
            if isinstance(weight, PackedWeight):
                return self._described(key, weight, rows, transposed, order)
        else:
            values, parts = self._joined(key, shape, torch.float32)
            for part, name in zip(parts, names, strict=True):
                part.copy_(self._file.values(name).view(shape))
            weight = self._restored(key, self._reordered(key, values))
        weight = weight if order is None else weight[:, order.argsort().to(weight.device)]
        return weight.mT if transposed else weight.view(own.shape)

    def _described(
        self, key: str, packed: PackedWeight, rows: torch.Tensor, transposed: bool, order: torch.Tensor | None
    ) -> PackedWeight:
        """Gives packed rows the form in which the model sees them, and an identity that is the same on any device."""
        order = None if order is None else order.to(self._device)
        weight = PackedWeight(packed.stored, packed.format, packed.shape[-1], self._dtype, transposed, order)
        weight.published = packed.published
        if weight.published:
            weight.source_sums = source_sums(rows)
        is_head = self._config.tie_word_embeddings and self._sources[key] == [EMBEDDINGS]
        if isinstance(self._module(key), torch.nn.Embedding) and not is_head:  # at once, or the rest might not fit
            move_to_host(weight)
        return weight

    def _bytes(self, key: str, shape: list[int]) -> torch.Tensor:
        """Reads a weight's tensors straight into their places, so that no stack of experts is held twice."""
        whole, parts = self._joined(key, [*shape[:-1], self._bytes_for(key, shape[-1])], torch.uint8)
        for part, name in zip(parts, self._sources[key], strict=True):
            if (kind := self._file.tensors[name].type) == self._type(key):
                self._file.read(name, part)
                continue
            stack = part.view(-1, *part.shape[-2:])
            for target, rows in zip(stack, self._file.read(name).view(*stack.shape[:2], -1), strict=True):
                values = from_ggml(kind, rows, shape[-1], torch.float32, CPU).clone()
                target.copy_(PackedWeight.of(values, COMMON_TYPE, torch.float32, CPU).stored)
        return whole

    def _joined(self, key: str, shape: list[int], dtype: torch.dtype) -> tuple[torch.Tensor, Any]:
        """Returns room for a weight, and the view that each of its tensors fills. gpt-oss's alternate by row."""
        count, along = len(self._sources[key]), self._joined_along(key)
        alternate = self._file.architecture == "gpt-oss"
        whole = torch.empty([*shape[:along], count * shape[along], *shape[along + 1 :]], dtype=dtype, device=CPU)
        return whole, whole.unflatten(along, (-1, count) if alternate else (count, -1)).unbind(along + alternate)

    def _reordered(self, key: str, rows: torch.Tensor) -> torch.Tensor:
        """Puts a tensor's rows in transformers' order. They may be values or bytes."""
        config = self._config
        if self._file.architecture in PAIRED and re.search(r"self_attn\.[qk]_proj\.", key):
            return rows.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2).contiguous()
        if found := BY_VALUE_HEAD.search(key):
            order = self._value_order(config.linear_value_head_dim if found[1] else 1)
            rows[-len(order) :] = rows[-len(order) :][order.argsort()]
        return rows

    def _column_order(self, key: str) -> torch.Tensor | None:
        """Returns the model's column that each stored one is, if they differ. Columns in blocks cannot be moved."""
        config = self._config
        moved = "linear_attn.out_proj" in key and config.linear_num_key_heads != config.linear_num_value_heads
        return self._value_order(config.linear_value_head_dim) if moved else None

    def _value_order(self, width: int) -> torch.Tensor:
        """A file takes one value head from each key head in turn, and transformers keeps a key head's together."""
        places = torch.arange(self._config.linear_num_value_heads * width, device=CPU)
        return places.view(self._config.linear_num_key_heads, -1, width).transpose(0, 1).flatten()

    def _restored(self, key: str, values: torch.Tensor) -> torch.Tensor:
        """Undoes the arithmetic that the converter does in advance."""
        if key.endswith(".A_log"):
            return values.neg().log()
        shifted = self._file.architecture in SHIFTED and key.endswith("norm.weight") and "linear_attn" not in key
        return values - 1 if shifted else values
