"""The engine's settings."""

import logging
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal

import torch
import transformers

from sparse_kv.core import checks
from sparse_kv.core.defaults import CACHE_DIR_GB
from sparse_kv.core.options import FORMATS, MAX_BLOCK_SIZE, MAX_EXTEND_TOKENS
from sparse_kv.engine.eviction import eviction_class
from sparse_kv.models.context import context_length
from sparse_kv.policies.base import SparsePolicy
from sparse_kv.policies.factory import SparsePolicyType

logger = logging.getLogger("sparse_kv")

DTYPES = {
    "FLOAT16": torch.float16,
    "FP16": torch.float16,
    "BFLOAT16": torch.bfloat16,
    "BF16": torch.bfloat16,
    "FLOAT32": torch.float32,
    "FP32": torch.float32,
}
BLOCK_MULTIPLE = 256
COMPUTED = -1
MAX_SPECULATIVE_TOKENS = 63


@dataclass
class Config:
    """The engine's settings, which docs/engine.md explains. `LLM` fills in the counts that are -1 or None."""

    model: str
    max_num_batched_tokens: int = 16384
    max_num_seqs: int = 512
    max_model_len: int | None = 4096
    gpu_memory_utilization: float = 0.9
    tensor_parallel_size: int = 1
    enforce_eager: bool = False
    hf_config: Any = None
    eos: int = -1
    kvcache_block_size: int = 1024
    num_kvcache_blocks: int = COMPUTED
    dtype: str | torch.dtype | None = None
    enable_cpu_offload: bool = False
    offload_policy: str = "lru"
    kv_type: str | None = None
    v_type: str | None = None
    budget: int | Literal["auto"] | None = "auto"
    policy: SparsePolicy | None = None
    num_transfer_streams: int = 4
    num_gpu_blocks: int = COMPUTED
    num_kv_buffers: int = 4
    num_gpu_kvcache_blocks: int = COMPUTED
    num_cpu_kvcache_blocks: int = COMPUTED
    sparse_policy: SparsePolicyType = SparsePolicyType.FULL
    sparse_topk_blocks: int = 8
    sparse_threshold_blocks: int = 4
    minference_adaptive_budget: float | None = 0.3
    minference_vertical_size: int = 1000
    minference_slash_size: int = 6096
    minference_num_sink_tokens: int = 30
    minference_num_recent_diags: int = 100
    xattn_stride: int = 8
    xattn_threshold: float = 0.9
    xattn_chunk_size: int | None = 16384
    xattn_use_triton: bool = True
    xattn_keep_sink: bool = False
    xattn_keep_recent: bool = False
    xattn_norm: float = 1.0
    xattn_use_bsa: bool = True
    _: KW_ONLY
    device: torch.device | str | int | None = None
    load_format: str = "auto"
    num_threads: int | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache_dir_gb: float = CACHE_DIR_GB
    extend_tokens: int = 1
    speculative_tokens: int = 0
    quantization: str | None = None
    sketch_prefill_samples: int | Literal["auto"] = "auto"
    # Fields of CacheOptions that replace those which the others give. `eval` scores other selectors through them.
    _cache_options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike):
            raise TypeError(f"model is a {type(self.model).__name__}, and needs a folder or a hub name")
        self.model = os.path.expanduser(self.model)
        self.fits_max_model_len = self.max_model_len is None
        self._check_sizes()
        self._check_choices()
        self._check_cache_dir()
        self._read_model()

    def _check(self, name: str, check: Any, *limits: Any) -> None:
        setattr(self, name, check(name, getattr(self, name), *limits))

    def _check_sizes(self) -> None:
        for name in ("max_num_batched_tokens", "max_num_seqs"):
            self._check(name, checks.integer, 1)
        for name in ("max_model_len", "num_threads"):
            if getattr(self, name) is not None:
                self._check(name, checks.integer, 1)
        for name, most in (("tensor_parallel_size", 8), ("num_transfer_streams", 32), ("num_kv_buffers", 64)):
            self._check(name, checks.integer, 1, most)
        self._check("extend_tokens", checks.integer, 1, MAX_EXTEND_TOKENS)
        self._check("speculative_tokens", checks.integer, 0, MAX_SPECULATIVE_TOKENS)
        self.gpu_memory_utilization = checks.number(
            "gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True
        )
        self._check("kvcache_block_size", checks.integer, BLOCK_MULTIPLE, MAX_BLOCK_SIZE)
        if self.kvcache_block_size % BLOCK_MULTIPLE:
            raise ValueError(
                f"kvcache_block_size is {self.kvcache_block_size}, and needs a multiple of {BLOCK_MULTIPLE}"
            )
        pairs = ("num_kvcache_blocks", "num_cpu_kvcache_blocks"), ("num_gpu_blocks", "num_gpu_kvcache_blocks")
        for pair in pairs:
            for name in pair:
                self._check(name, checks.integer, COMPUTED, checks.MAX_TOKENS // self.kvcache_block_size)
                if not getattr(self, name) and pair is pairs[0]:
                    raise ValueError(f"{name} is 0, and needs at least 1, or -1 to compute it")
            first, second = (getattr(self, name) for name in pair)
            if len({first, second} - {COMPUTED}) > 1:
                raise ValueError(f"{pair[0]} is {first} and {pair[1]} is {second}, and both count the same blocks")

    def _check_choices(self) -> None:
        for name in ("enforce_eager", "enable_cpu_offload"):
            self._check(name, checks.flag)
        for name in ("kv_type", "v_type"):
            if getattr(self, name) is not None:
                self._check(name, checks.choice, FORMATS)
        if self.budget not in ("auto", None):
            self._check("budget", checks.integer, 1)
        self.load_format = checks.choice("load_format", self.load_format, ("AUTO", "DUMMY")).lower()
        eviction_class(self.offload_policy)
        if self.device is not None:
            self._check("device", checks.device)
        if not isinstance(self.sparse_policy, SparsePolicyType):
            names = SparsePolicyType.__members__
            self.sparse_policy = names[checks.choice("sparse_policy", self.sparse_policy, names)]
        if not isinstance(self.policy, SparsePolicy | None):
            raise TypeError(f"policy is {self.policy!r}, and needs an instance of SparsePolicy")
        if self.policy is not None and self.sparse_policy is not SparsePolicyType.FULL:
            raise ValueError(f"sparse_policy is {self.sparse_policy.name} and policy is given; leave one of them out")
        if self.dtype is not None:
            checks.choice("dtype", str(self.dtype).removeprefix("torch."), (*DTYPES, "AUTO"))
        if self.quantization is not None:
            self._check("quantization", checks.quantization)
            if self.tensor_parallel_size > 1:
                raise ValueError("quantization is given, and needs a tensor_parallel_size of 1")

    def _check_cache_dir(self) -> None:
        self.cache_dir_gb = checks.number("cache_dir_gb", self.cache_dir_gb, 0, above=True)
        if self.cache_dir is None:
            return
        self.cache_dir = os.path.expanduser(checks.path("cache_dir", self.cache_dir))
        if self.tensor_parallel_size > 1:
            raise ValueError("cache_dir is given, and needs a tensor_parallel_size of 1")
        for part in self.policy._parts() if self.policy else ():
            if vars(part) and type(part).__repr__ is SparsePolicy.__repr__:
                raise ValueError(
                    f"cache_dir is given, and needs {type(part).__name__} to show its settings in __repr__"
                )

    def _read_model(self) -> None:
        if self.hf_config is None:
            try:
                self.hf_config = transformers.AutoConfig.from_pretrained(self.model)
            except (OSError, ValueError) as error:
                raise OSError(f"model is '{self.model}', and no model's config could be read there: {error}") from error
        if not isinstance(self.hf_config, transformers.PreTrainedConfig):
            raise TypeError(f"hf_config is a {type(self.hf_config).__name__}, and needs a transformers config")
        text = self.text_config
        limit = context_length(self.hf_config)
        if self.max_model_len not in (None, Config.max_model_len) and self.context_length > limit:
            logger.warning("max_model_len is lowered from %d to the model's limit of %d.", self.max_model_len, limit)
        self.max_model_len = min(self.context_length, limit)
        self._check("eos", checks.integer, -1, text.vocab_size - 1)
        layers = text.per_layer_config if getattr(text, "per_layer_attributes", None) else [text]
        kv_heads = min(getattr(x, "num_key_value_heads", None) or getattr(x, "num_attention_heads", 1) for x in layers)
        if kv_heads % self.tensor_parallel_size:
            sizes = ", ".join(str(size) for size in range(1, 9) if kv_heads % size == 0)
            raise ValueError(
                f"tensor_parallel_size is {self.tensor_parallel_size}, and needs to divide the model's {kv_heads} KV "
                f"heads; these sizes work: {sizes}"
            )

    @property
    def context_length(self) -> int:
        """`max_model_len` as a number."""
        return self.max_model_len or checks.MAX_TOKENS

    @property
    def text_config(self) -> Any:
        return self.hf_config.get_text_config(decoder=True)

    @property
    def torch_dtype(self) -> torch.dtype | str | None:
        """The dtype, "auto", or None for the model's own."""
        return None if self.dtype is None else DTYPES.get(str(self.dtype).removeprefix("torch.").upper(), "auto")

    def with_prefix(self, prefix: str) -> dict[str, Any]:
        """The fields whose names start so, under the rest of their names."""
        names = [each.name for each in fields(self) if each.name.startswith(prefix)]
        return {name.removeprefix(prefix): getattr(self, name) for name in names}
