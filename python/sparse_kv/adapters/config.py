"""Config: nano-vllm's settings, and their translation into the engine's options."""

import logging
import os
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal

import torch
import transformers

from sparse_kv.adapters.eviction import eviction_class
from sparse_kv.core import checks
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.model import model_name, read_config
from sparse_kv.engine.options import EngineOptions
from sparse_kv.models.context import context_length
from sparse_kv.policies.base import SparsePolicy
from sparse_kv.policies.factory import SparsePolicyType, create_sparse_policy
from sparse_kv.policies.hybrid import HybridPolicy

logger = logging.getLogger("sparse_kv")

COMPUTED = -1
# The fields that mean what the engine's options of their names do.
SHARED = (
    *("max_num_batched_tokens", "max_num_seqs", "max_model_len", "gpu_memory_utilization", "tensor_parallel_size"),
    *("enforce_eager", "eos", "kvcache_block_size", "enable_cpu_offload", "kv_type", "v_type", "num_transfer_streams"),
    *("num_kv_buffers", "load_format", "cache_dir", "cache_dir_gb", "extend_tokens", "speculative_tokens"),
)
# Each policy's arguments are the fields that start so.
PREFIXES = {"QUEST": "sparse_", "MINFERENCE": "minference_", "XATTN": "xattn_", "SKETCH_PREFILL": "sketch_prefill_"}


@dataclass
class Config:
    """The settings of `LLM`, which docs/engine.md explains. `LLM` fills in the counts that are -1 or None."""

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
    cache_dir_gb: float = EngineOptions.cache_dir_gb
    extend_tokens: int | str = 1
    speculative_tokens: int = 0
    quantization: str | None = None
    sketch_prefill_samples: int | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        self.model = model_name(self.model)
        if self.device is not None:
            self.device = checks.device("device", self.device)
        if not isinstance(self.sparse_policy, SparsePolicyType):
            names = SparsePolicyType.__members__
            self.sparse_policy = names[checks.choice("sparse_policy", self.sparse_policy, names)]
        eviction_class(self.offload_policy)
        checked = EngineOptions(**self._options())
        vars(self).update({name: getattr(checked, name) for name in SHARED})
        self._check_against_model()

    def _options(self) -> dict[str, Any]:
        """Returns the fields of EngineOptions."""
        policy = self._policy()
        return {name: getattr(self, name) for name in SHARED} | {
            "dtype": self.dtype,
            "device": "auto" if self.device is None else self.device,
            "quantize": None if self.quantization is None else checks.quantization("quantization", self.quantization),
            "threads": None if self.num_threads is None else checks.integer("num_threads", self.num_threads, 1),
            "num_kvcache_blocks": self._blocks("num_kvcache_blocks", "num_cpu_kvcache_blocks", 1),
            "num_gpu_blocks": self._blocks("num_gpu_blocks", "num_gpu_kvcache_blocks", 0),
            "policy": policy,
            "budget": self._budget(policy),
            "owns_process": False,
        }

    def _fill(self, engine: Engine) -> None:
        """Takes the values that an engine has computed."""
        self.eos, plan = next(iter(engine.eos_token_ids), -1), engine.plan
        self.max_model_len, self.max_num_batched_tokens = plan.max_model_len, plan.step_tokens
        self.num_kvcache_blocks = self.num_cpu_kvcache_blocks = plan.host_blocks
        self.num_gpu_blocks = self.num_gpu_kvcache_blocks = plan.device_blocks

    def _blocks(self, name: str, alias: str, least: int) -> int | None:
        """Returns the count that two fields give, or None if it is to be computed."""
        given = {}
        for each in (name, alias):
            if (count := checks.integer(each, getattr(self, each), COMPUTED, checks.MAX_TOKENS // 256)) != COMPUTED:
                given[each] = checks.integer(each, count, least)
        if len(set(given.values())) > 1:
            raise ValueError(f"{name} is {given[name]} and {alias} is {given[alias]}, and both count the same blocks")
        return next(iter(given.values()), None)

    def _policy(self) -> SparsePolicy | None:
        kind = self.sparse_policy
        if not isinstance(self.policy, SparsePolicy | None):
            raise TypeError(f"policy is {self.policy!r}, and needs an instance of SparsePolicy")
        if self.policy is not None and kind is not SparsePolicyType.FULL:
            raise ValueError(f"sparse_policy is {kind.name} and policy is given; leave one of them out")
        if (prefix := PREFIXES.get(kind.name)) is None:
            return self.policy
        names = [each.name for each in fields(self) if each.name.startswith(prefix) and each.name != "sparse_policy"]
        try:
            policy = create_sparse_policy(kind, **{name.removeprefix(prefix): getattr(self, name) for name in names})
        except (TypeError, ValueError) as error:
            raise type(error)(f"{prefix}{error}") from None  # its message starts with the rest of the field's name
        keeps_decoding = kind is SparsePolicyType.QUEST or self.budget in ("auto", None)
        return policy if keeps_decoding else HybridPolicy(policy, None)

    def _budget(self, policy: SparsePolicy | None) -> int | str:
        """A number turns the sketch on, wherever no policy decides the decoding."""
        left_open = policy is not None and policy._for_phase(is_prefill=False) is None
        if self.budget in ("auto", None):
            return "auto" if self.budget and (left_open or self.sparse_policy is SparsePolicyType.SKETCH) else "dense"
        if policy is not None and not left_open:
            raise ValueError(f"budget is {self.budget}, and has no effect with {policy!r}; leave it out")
        return checks.integer("budget", self.budget, 1)

    def _check_against_model(self) -> None:
        self.hf_config = read_config(self.model) if self.hf_config is None else self.hf_config
        if not isinstance(self.hf_config, transformers.PreTrainedConfig):
            raise TypeError(f"hf_config is a {type(self.hf_config).__name__}, and needs a transformers config")
        text, limit = self.hf_config.get_text_config(decoder=True), context_length(self.hf_config)
        if self.max_model_len is not None and self.max_model_len > limit:
            if self.max_model_len != Config.max_model_len:
                logger.warning(
                    "max_model_len is lowered from %d to the model's limit of %d.", self.max_model_len, limit
                )
            self.max_model_len = limit
        checks.integer("eos", self.eos, -1, text.vocab_size - 1)
        layers = text.per_layer_config if getattr(text, "per_layer_attributes", None) else [text]
        kv_heads = min(getattr(x, "num_key_value_heads", None) or getattr(x, "num_attention_heads", 1) for x in layers)
        if kv_heads % self.tensor_parallel_size:
            sizes = ", ".join(str(size) for size in range(1, 9) if kv_heads % size == 0)
            raise ValueError(
                f"tensor_parallel_size is {self.tensor_parallel_size}, and needs to divide the model's {kv_heads} KV "
                f"heads; these sizes work: {sizes}"
            )
