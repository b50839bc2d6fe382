"""A model by its name: its config at once, and its tokenizer and weights when they are needed."""

import copy
import dataclasses
import functools
import logging
import os
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from sparse_kv.core import checks
from sparse_kv.core.defaults import DTYPES, EXTEND_TOKENS
from sparse_kv.core.devices import choose_device
from sparse_kv.core.memory import trim_heap
from sparse_kv.core.options import BY_LENGTH, FORMAT_OF, UNLIMITED, CacheOptions
from sparse_kv.core.pool import new_pool
from sparse_kv.engine.options import EngineOptions
from sparse_kv.engine.tokenizer import eos_token_ids
from sparse_kv.models.adapters import refuse_bare_adapter
from sparse_kv.models.context import context_length, extended
from sparse_kv.models.gguf import config as gguf_config
from sparse_kv.models.gguf.file import GgufFile
from sparse_kv.models.gguf.locate import is_gguf
from sparse_kv.models.gguf.tokenizer import read_generation_config, read_tokenizer
from sparse_kv.models.mtp import has_head
from sparse_kv.models.spec import ModelSpec
from sparse_kv.policies.factory import PREFILLS, create_sparse_policy
from sparse_kv.policies.hybrid import HybridPolicy
from sparse_kv.policies.translate import with_policy

logger = logging.getLogger("sparse_kv")

TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")


def model_name(given: Any) -> str:
    """Checks the name of a model."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"model is a {type(given).__name__}, and needs a folder, a .gguf file or a hub name")
    return os.path.expanduser(given)


def read_config(name: str) -> Any:
    """Reads a model's transformers config, from its folder, its GGUF file or the hub."""
    if is_gguf(name):
        return gguf_config.read_config(GgufFile(name))
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        refuse_bare_adapter(name)
        place = "folder" if os.path.isdir(name) else "name"
        raise OSError(f"model is '{name}', and no model could be loaded from that {place}: {error}") from error


class Model:
    """A model and the options to run it with. It loads no weights, so bad input fails fast."""

    def __init__(self, name: Any, config: Any = None, **options: Any) -> None:
        """`config` replaces the model's own, and `options` are the fields of EngineOptions."""
        self.name, self.options = model_name(name), (own := EngineOptions(**options))
        self.device = choose_device(None if own.device == "auto" else own.device)
        if own.owns_process:
            torch.set_num_threads(new_pool("threads", own.threads).threads)
        self.config = read_config(self.name) if config is None else config
        self.spec = ModelSpec.of(self.config)
        limit = context_length(self.config)
        self.context, start = (
            own.context or limit,
            checks.integer("yarn_orig_ctx", own.yarn_orig_ctx or limit, 1, limit),
        )
        if own.yarn_orig_ctx and (own.context or 0) <= start:
            raise ValueError(f"--yarn-orig-ctx is {start:,}, and needs a longer --context to stretch to")
        self.extended_to = self.context if self.context > start else None
        if self.extended_to:
            self.config = extended(self.config, self.context, own.yarn_orig_ctx)
            logger.warning(
                "The context of %s is extended from %s to %s tokens by YaRN, which can change its answers.",
                *(self.name, f"{start:,}", f"{self.context:,}"),
            )

    def with_options(self, **changes: Any) -> Self:
        """Returns a copy under other options. Its context and its device stay."""
        other = copy.copy(self)
        other.options = dataclasses.replace(self.options, **changes)
        return other

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, or None for a folder or a file without one, which serves token ids only."""
        if is_gguf(self.name):
            tokenizer = read_tokenizer(GgufFile(self.name))
            trim_heap()  # building it leaves three times its size behind
            return tokenizer
        folder = Path(self.name)
        present = not folder.is_dir() or any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)
        return transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False) if present else None

    @functools.cached_property
    def generation_config(self) -> Any:
        if is_gguf(self.name):
            return read_generation_config(GgufFile(self.name))
        try:
            return transformers.GenerationConfig.from_pretrained(self.name)
        except OSError:
            return transformers.GenerationConfig(eos_token_id=getattr(self.text_config, "eos_token_id", None))

    @property
    def eos_token_ids(self) -> list[int]:
        return [self.options.eos] if self.options.eos >= 0 else eos_token_ids(self.tokenizer, self.generation_config)

    def uses_mtp(self) -> bool:
        """Returns whether the options want drafts from an MTP head, and the files have one. `mtp` refuses without."""
        own = self.options
        if not own.draft_tokens or own.draft == "lookup" or own.tensor_parallel_size > 1:
            return False
        found = has_head(self.name, self.config, dummy=own.load_format == "dummy")
        if own.draft == "mtp" and not found:
            remedy = "put its mtp-*.gguf file beside it, or use auto" if is_gguf(self.name) else "use auto or lookup"
            raise ValueError(f"draft is 'mtp', and {self.name} has no MTP head of the Qwen3.5 family; {remedy}")
        return found

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config(decoder=True)

    @property
    def dtype(self) -> torch.dtype | str | None:
        """The dtype as `load_model` takes it."""
        return getattr(torch, DTYPES[name]) if (name := self.options.dtype) in DTYPES else name

    @property
    def max_model_len(self) -> int:
        """The longest sequence that is asked for."""
        return self.options.max_model_len or self.context

    @property
    def may_shorten(self) -> bool:
        """Whether that length is only the model's limit, and may be lowered to what fits in memory."""
        return self.options.max_model_len is None and self.context >= context_length(self.config)

    @property
    def long_rope(self) -> bool:
        """Whether LongRoPE's long table serves every position. Keys are stored for good, so they cannot switch."""
        return self.spec.rope_switch is not None and self.max_model_len > self.spec.rope_switch

    def cache_options(self, dtype: torch.dtype = torch.float32) -> CacheOptions:
        """Returns the KV cache's options, for weights that compute in this dtype."""
        if dtype not in FORMAT_OF:
            raise TypeError(f"the model's dtype is {dtype}, and dtype needs to be float16, bfloat16 or float32")
        own, policy = self.options, self.options.policy
        if own.prefill != "dense":  # a policy for prefill alone leaves the decoding to the budget
            name = "SKETCH" if own.prefill == "auto" else own.prefill.upper()
            policy = HybridPolicy(create_sparse_policy(PREFILLS[name]), None)
        options = CacheOptions(
            block_size=own.block_size,
            kv_type=own.kv_type or FORMAT_OF[dtype],
            v_type=own.v_type,
            anchor_type="SKETCH",
            block_selection_mode="SEPARATE",
            budget=own.budget if isinstance(own.budget, int) else BY_LENGTH if own.budget == "auto" else UNLIMITED,
            max_seq_len=self.max_model_len,
            extend_tokens=own.extend_tokens if isinstance(own.extend_tokens, int) else EXTEND_TOKENS,
            wide_extend=own.extend_tokens != 1,
        )
        options = with_policy(dataclasses.replace(options, **own.selector), policy)
        if options.sparse or own.enable_cpu_offload:
            return options
        # Dense attention has no other use for the window than to say how many of the latest rows the GPU keeps.
        return dataclasses.replace(options, local_windows_len=max(0, self.max_model_len - options.block_size))
