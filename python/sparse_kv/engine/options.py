"""The engine's options, at the commands' defaults. A field with a `help` is a flag, and an option of `load`.

This module loads without torch, so that a command's help is quick.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from sparse_kv.core.defaults import DTYPES, EXTEND_TOKENS, FORMATS, MAX_BLOCK_SIZE, MAX_EXTEND_TOKENS

if TYPE_CHECKING:
    from sparse_kv.policies.base import SparsePolicy

BLOCK_MULTIPLE = 256


def option(default: Any, check: str | None = None, *limits: Any, help: str = "", shown: str | bool = True) -> Any:
    """Declares an option. `check` names a function of core/checks.py, and `shown` describes the default in the help."""
    return field(default=default, metadata={"check": check, "limits": limits, "help": help, "shown": shown})


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Where and how a model's weights are loaded."""

    context: int | None = option(
        None, "integer", 1, help="The most tokens. Past the model's own limit, YaRN extends it.", shown="the model's"
    )
    yarn_orig_ctx: int | None = option(
        None, "integer", 1, help="The length that YaRN stretches to --context: 32768 for Qwen3.", shown="the model's"
    )
    dtype: str | None = option(  # None is the model's own, also on a CPU
        "auto",
        "lower_choice",
        (*DTYPES, "auto"),
        help="The model's dtype: float32, bfloat16, float16, or auto: its own, computed in float32 on a CPU.",
    )
    quantize: str | None = option(None, "quantization", help="Quantize the weights as they load: int8 or int4.")
    device: Any = option("auto", help="Where the model runs: auto, cpu, cuda or cuda:N.")  # noqa: RUF009
    threads: int | None = option(None, "integer", 1, help="CPU threads.", shown="the usable cores")
    load_format: str = option("auto", "lower_choice", ("auto", "dummy"))
    enforce_eager: bool = option(False, "flag")
    tensor_parallel_size: int = option(1, "integer", 1, 8)
    eos: int = option(-1, "integer", -1)
    owns_process: bool = True  # it may set torch's threads, and hold the process to the plan's GPU memory


@dataclass(frozen=True, kw_only=True)
class StorageOptions:
    """How the KV cache is stored, and how much memory it may take. A count of None is computed."""

    kv_type: str | None = option(  # None is the model's dtype
        "Q8_0", "choice", FORMATS, help="The cache's format: FP16, BF16, FP32, Q8_0 or Q4_0."
    )
    v_type: str | None = option(None, "choice", FORMATS, help="The values' own format.", shown="--kv-type")
    cache_gb: float | None = option(
        None, "positive", help="The most host memory that the KV cache takes.", shown="80% of what is free"
    )
    cache_dir: str | None = option(None, "path", help="A folder that keeps what was read across restarts.")
    cache_dir_gb: float = option(50.0, "positive", help="The most that the folder may hold.")
    kvcache_block_size: int = option(BLOCK_MULTIPLE, "integer", BLOCK_MULTIPLE, MAX_BLOCK_SIZE)
    num_kvcache_blocks: int | None = None
    num_gpu_blocks: int | None = 0
    enable_cpu_offload: bool = option(True, "flag")
    gpu_memory_utilization: float = option(0.95, "positive", 1)
    num_kv_buffers: int = option(2, "integer", 1, 64)
    num_transfer_streams: int = option(1, "integer", 1, 32)


@dataclass(frozen=True, kw_only=True)
class SelectionOptions:
    """Which tokens are attended."""

    budget: str | int = option(
        "auto", "count_or", ("auto", "dense"), help="Tokens attended per step: a number, auto or dense."
    )
    prefill: str = option(
        "dense",
        "lower_choice",
        ("dense", "auto", "sketch", "minference", "xattn"),
        help="The attention that reads a text: dense, sketch (quicker, and less close), auto (sketch where dense "
        "attention takes over a minute), minference or xattn.",
    )
    extend_tokens: str | int = option(
        1,
        "count_or",
        ("auto",),
        MAX_EXTEND_TOKENS,
        help=f"Read questions of up to this many tokens sparsely. auto is {EXTEND_TOKENS}, where dense attention takes "
        "over a quarter of a second.",
    )
    policy: "SparsePolicy | None" = None  # in place of `prefill`, and of `budget` if it decides the decoding
    selector: Mapping[str, Any] = field(default_factory=dict)  # fields of CacheOptions, for another than the sketch


@dataclass(frozen=True, kw_only=True)
class SchedulerOptions:
    """How much goes into one step."""

    speculative_tokens: int = option(15, "integer", 0, 63, help="The most tokens to draft at a step; 0 for none.")
    draft: str = option(
        "auto",
        "lower_choice",
        ("auto", "lookup", "mtp", "none"),
        help="The source of drafts: lookup (in the context), mtp (also the model's own head), auto (mtp where there is "
        "a head that fits), or none.",
    )
    max_model_len: int | None = option(None, "integer", 1)  # None: as much of the context as fits in memory
    max_num_seqs: int = option(32, "integer", 1)
    max_num_batched_tokens: int | None = option(None, "integer", 1)  # None: what suits the device


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """How conversations are worded and answered."""

    chat_template: str | None = option(None, "path", help="A Jinja file with the chat template.", shown="the model's")
    reasoning_budget: int = option(
        -1, "integer", -1, help="The most tokens that a chat's answer reasons for; 0 for none, and -1 for no limit."
    )


@dataclass(frozen=True, kw_only=True)
class EngineOptions(ChatOptions, SchedulerOptions, SelectionOptions, StorageOptions, ModelOptions):
    """All the groups, checked when they are made."""

    def __post_init__(self) -> None:
        from sparse_kv.core import checks

        for each in fields(self):
            value, check = getattr(self, each.name), each.metadata.get("check")
            if check and not (value is None and isinstance(None, each.type)):  # type: ignore[arg-type]
                object.__setattr__(self, each.name, getattr(checks, check)(each.name, value, *each.metadata["limits"]))
        if self.kvcache_block_size % BLOCK_MULTIPLE:
            raise ValueError(
                f"kvcache_block_size is {self.kvcache_block_size}, and needs a multiple of {BLOCK_MULTIPLE}"
            )
        if self.policy is not None and self.prefill != "dense":
            raise ValueError(f"prefill is {self.prefill!r} and policy is given; leave one of them out")
        if self.draft == "mtp" and self.tensor_parallel_size > 1:
            raise ValueError("draft is 'mtp', and needs a tensor_parallel_size of 1")
        for name, value in (("quantization", self.quantize), ("cache_dir", self.cache_dir)):
            if value is not None and self.tensor_parallel_size > 1:
                raise ValueError(f"{name} is given, and needs a tensor_parallel_size of 1")
        if self.cache_dir is not None:
            object.__setattr__(self, "cache_dir", os.path.expanduser(self.cache_dir))

    @property
    def block_size(self) -> int:
        """The tokens of a block, in the KV cache and so in the memory plan. A selector may have its own."""
        return self.selector.get("block_size", self.kvcache_block_size)

    @property
    def draft_tokens(self) -> int:
        return 0 if self.draft == "none" else self.speculative_tokens


FLAGS = {each.name: each for each in fields(EngineOptions) if each.metadata.get("help")}
