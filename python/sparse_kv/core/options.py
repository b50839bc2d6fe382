"""What every front end translates its arguments into: a model's shape, and validated options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from sparse_kv.core import checks
from sparse_kv.core.defaults import FORMATS, MAX_BLOCK_SIZE, MAX_EXTEND_TOKENS
from sparse_kv.core.native import cpu

if TYPE_CHECKING:
    from sparse_kv.policies.base import SparsePolicy

# In the order of the C++ enumeration.
ANCHORS = ("BLOCK_MEAN", "BLOCK_MAX", "QUEST", "FIXED", "DYNAMIC", "SKETCH", "EXACT")

QUANTIZED = ("Q8_0", "Q4_0")
QUANTIZATIONS = {"int8": "Q8_0", "int4": "Q4_0"}  # of weights
FORMAT_OF = {torch.float16: "FP16", torch.bfloat16: "BF16", torch.float32: "FP32"}
ANCHOR_COUNTS = {"BLOCK_MEAN": 1, "BLOCK_MAX": 1, "QUEST": 2}
TOKEN_ANCHORS = ("SKETCH", "EXACT")
# Per ranking, on a GPU. For a budget that needs more, the CPU scans its own sketch.
MAX_CANDIDATES = 1 << 17
UNLIMITED = -1
BY_LENGTH = -2
# From this length on the default budget is doubled. Before it, only a question's is: docs/quality.md.
DOUBLED_FROM = 65536


class SelectionParams(NamedTuple):
    """The sink, window and budget of one decode step. The C++ struct of this name explains each field."""

    sink_blocks: int = 1
    local_blocks: int = 0
    top_blocks: int = UNLIMITED
    budget: int = UNLIMITED
    window: int = 0
    sliding: int = 0
    threshold_blocks: int = -1
    sampled: bool = False


@dataclass(frozen=True)
class Shape:
    """The sizes of a cache: its layers, and their heads."""

    layers: int
    kv_heads: int
    q_heads: int
    head_dim: int

    @classmethod
    def checked(cls, **sizes: Any) -> "Shape":
        """Makes a shape from the four sizes in order. Errors use the caller's names for the sizes."""
        limits = (4096, 1024, 4096, cpu.MAX_DIM)
        shape = cls(*(checks.integer(*item, 1, high) for item, high in zip(sizes.items(), limits, strict=True)))
        if shape.q_heads % shape.kv_heads:
            _, kv_name, q_name, _ = sizes
            raise ValueError(f"{q_name} is {shape.q_heads}, and needs a multiple of {kv_name} ({shape.kv_heads})")
        return shape

    @classmethod
    def of(cls, config: Any) -> "Shape":
        """Reads the shape from a transformers config, or any object with the same size fields."""
        if hasattr(config, "get_text_config"):
            config = config.get_text_config(decoder=True)
        for name in ("num_hidden_layers", "num_attention_heads", "hidden_size"):
            if not hasattr(config, name):
                raise TypeError(f"config is a {type(config).__name__} with no {name}, and needs a model's config")
        # In BART and its kin the usual names give the encoder's sizes, even where there is only a decoder.
        heads = getattr(config, "decoder_attention_heads", config.num_attention_heads)
        heads = checks.integer("num_attention_heads", heads, 1)
        return cls.checked(
            num_hidden_layers=layer_count(config),
            num_key_value_heads=getattr(config, "num_key_value_heads", None) or heads,
            num_attention_heads=heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        )


def layer_count(config: Any) -> Any:
    """Returns the number of a config's decoder layers, or None if it does not say."""
    return getattr(config, "decoder_layers", None) or getattr(config, "num_hidden_layers", None)


@dataclass(frozen=True)
class CacheOptions:
    """How a cache stores and selects, validated when made. `aliases` has a front end's own names, for its errors."""

    block_size: int
    kv_type: str
    anchor_type: str
    block_selection_mode: str
    v_type: str | None = None
    key_transform: bool | None = None  # None: when keys or values are Q4_0
    anchor_num: int | None = None  # None: what the anchor type needs
    layer_step: int = 1
    token_step: int = 1
    layer_offset: int = 0
    budget: int = UNLIMITED
    topk: int = UNLIMITED
    local_windows_len: int | None = None
    dense_layer_num: int = 0
    preselect_block: bool = False
    preselect_block_count: int = 96
    prefill_chunk_size: int = 20480
    max_seq_len: int = checks.MAX_TOKENS
    extend_tokens: int = 1
    wide_extend: bool = False  # an extend step has more than the default budget, so it cannot verify drafts
    gpu_cache_gb: float | str = 0.0  # GPU memory up to which hot rows grow past their usual number, or "auto"
    small_pieces: bool = False  # GPU memory is short: earlier rows cross the bus fewer at a time
    low_memory: bool = False  # it is shorter still: fewer hot rows, and none during a prefill
    aliases: Mapping[str, str] = field(default_factory=dict)
    # policies/translate.py sets these three.
    policy: "SparsePolicy | None" = None
    sink_blocks: int = 1
    threshold_blocks: int = -1

    def __post_init__(self) -> None:
        self._check("block_size", checks.integer, 1, MAX_BLOCK_SIZE)
        self._check("kv_type", checks.choice, FORMATS)
        self._default("v_type", self.kv_type)
        self._check("v_type", checks.choice, FORMATS)
        self._default("key_transform", "Q4_0" in (self.kv_type, self.v_type) and self.kv_type in QUANTIZED)
        self._check("key_transform", checks.flag)
        self._check("anchor_type", checks.choice, ANCHORS)
        self._check("block_selection_mode", checks.choice, ("SHARED", "SEPARATE"))
        self._check_anchor_num()
        for name in ("layer_step", "token_step", "preselect_block_count", "prefill_chunk_size", "max_seq_len"):
            self._check(name, checks.integer, 1)
        self._check("layer_offset", checks.integer, 0, self.layer_step - 1)
        self._check("topk", checks.integer, UNLIMITED)
        self._check("extend_tokens", checks.integer, 1, MAX_EXTEND_TOKENS)
        if self.gpu_cache_gb != "auto":
            self._check("gpu_cache_gb", checks.number, 0)
        self._check("dense_layer_num", checks.integer)
        self._check("preselect_block", checks.flag)
        if self.local_windows_len is not None:
            self._check("local_windows_len", checks.integer)
        least = cpu.smallest_budget(self.unit, self.local_windows_len or 0)
        if 0 <= self.budget < least:
            raise ValueError(f"budget is {self.budget}, and needs at least {least} to hold the sink and the window")

    def _check(self, name: str, check: Any, *limits: Any) -> None:
        object.__setattr__(self, name, check(self.aliases.get(name, name), getattr(self, name), *limits))

    def _default(self, name: str, value: Any) -> None:
        if getattr(self, name) is None:
            object.__setattr__(self, name, value)

    def _check_anchor_num(self) -> None:
        needed = ANCHOR_COUNTS.get(self.anchor_type)
        self._default("anchor_num", needed or 1)
        self._check("anchor_num", checks.integer, 1, max(self.block_size, needed or 0))
        if needed not in (None, self.anchor_num):
            raise ValueError(f"anchor_num is {self.anchor_num}, and anchor_type {self.anchor_type} needs {needed}")

    @property
    def unit(self) -> int:
        """Tokens that the selector chooses at a time."""
        return 1 if self.anchor_type in TOKEN_ANCHORS else self.block_size

    @property
    def quantized(self) -> bool:
        return self.kv_type in QUANTIZED or self.v_type in QUANTIZED

    @property
    def file_block_size(self) -> int:
        """The smallest run of tokens that can be copied out of a block by itself."""
        return self.block_size if self.block_size % cpu.TILE else cpu.TILE

    @property
    def sparse(self) -> bool:
        return (self.budget, self.topk) != (UNLIMITED, UNLIMITED)

    @property
    def scans_all(self) -> bool:
        """Whether a sketch nominates among all tokens, which a GPU can do."""
        return self.anchor_type == "SKETCH" and self.sparse and not self.preselect_block

    @property
    def scans_every_step(self) -> bool:
        """Whether the sketch is scanned at every step and layer. A selection that is reused is kept on the CPU."""
        return self.scans_all and self.token_step == self.layer_step == 1

    def attend_range(self, length: int, *, extend: bool = False) -> cpu.AttendRange:
        """Returns what a decode step at this length attends in a sparse layer, or an `extend` step's first token."""
        selection = self.selection(self.dense_layer_num, extend_at=length if extend else None)
        return cpu.attend_range(selection, self.block_size, self.unit, length)

    @property
    def needs_importance(self) -> bool:
        return self.sparse and (self.anchor_type == "DYNAMIC" or self.preselect_block)

    def check_length(self, length: int) -> None:
        if length > self.max_seq_len:
            name = self.aliases.get("max_seq_len", "max_seq_len")
            raise ValueError(f"the sequence would reach {length} tokens, and {name} is {self.max_seq_len}")

    def selection(self, layer: int, sliding: int = 0, extend_at: int | None = None) -> SelectionParams:
        """Returns the sink, window and budget of this layer's decode steps, or of an extend step at some length."""
        if sliding or layer < self.dense_layer_num:
            return SelectionParams(sliding=sliding)
        if self.budget == UNLIMITED:
            local = (self.local_windows_len or 0) // self.block_size
            return SelectionParams(self.sink_blocks, local, self.topk, threshold_blocks=self.threshold_blocks)
        window = 0 if self.local_windows_len is None else max(1, self.local_windows_len)
        budget = self.budget
        if extend_at is not None and self.wide_extend and self.scans_every_step and (budget, window) == (BY_LENGTH, 0):
            usual, doubled = (cpu.default_budget(1, length) for length in (extend_at, DOUBLED_FROM))
            budget = max(usual, min(2 * usual, doubled))
        # A sample's weights hold for one step, and only where every token could have been drawn.
        return SelectionParams(top_blocks=self.topk, budget=budget, window=window, sampled=self.scans_every_step)
