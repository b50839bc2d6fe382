"""A language model as the commands name it: its config and prompt at once, and its weights when they are needed."""

import functools
import logging
import os
from pathlib import Path
from typing import Any

import torch
import transformers

from sparse_kv.core import checks
from sparse_kv.core.defaults import INSTRUCTION
from sparse_kv.core.devices import choose_device
from sparse_kv.core.pool import new_pool
from sparse_kv.documents.prompt import DocumentPrompt
from sparse_kv.documents.sources import Sources
from sparse_kv.engine.config import DTYPES, Config
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.request import ContextLengthError
from sparse_kv.models.context import context_length, extended
from sparse_kv.models.forward import CHUNKS
from sparse_kv.models.loader import load_model
from sparse_kv.models.spec import ModelSpec
from sparse_kv.policies.factory import PREFILLS, SparsePolicyType, create_sparse_policy
from sparse_kv.policies.hybrid import HybridPolicy

logger = logging.getLogger("sparse_kv")


def engine_fields(
    *,
    budget: str = "auto",
    kv_type: str = "Q8_0",
    prefill: str = "dense",
    device: str = "auto",
    threads: int | None = None,
    dtype: str = "auto",
    quantize: str | None = None,
    extend_tokens: int = 1,
    speculative_tokens: int = 0,
) -> dict[str, Any]:
    """Turns the commands' flags into the fields of a Config, and sets torch's threads."""
    if budget not in ("auto", "dense") and not budget.isdecimal():
        raise ValueError(f"budget is {budget!r}, and needs a number of tokens, auto or dense")
    prefill = checks.choice("prefill", prefill, ("DENSE", *PREFILLS))
    where = choose_device(None if device == "auto" else device)
    checks.choice("dtype", dtype, ("AUTO", *DTYPES))
    if quantize is not None:
        quantize = checks.quantization("quantize", quantize)
    torch.set_num_threads(new_pool("threads", threads).threads)
    return {
        "budget": int(budget) if budget.isdecimal() else None if budget == "dense" else budget,
        # A policy for prefill alone leaves the decoding to the budget.
        "policy": None if prefill == "DENSE" else HybridPolicy(create_sparse_policy(PREFILLS[prefill]), None),
        "sparse_policy": SparsePolicyType.SKETCH if prefill == "DENSE" else SparsePolicyType.FULL,
        "kv_type": kv_type,
        "device": where,
        "dtype": dtype,
        "quantization": quantize,
        "extend_tokens": extend_tokens,
        "speculative_tokens": speculative_tokens,
        "num_threads": threads,
        "max_model_len": None,
        "max_num_batched_tokens": CHUNKS[where.type],
        "max_num_seqs": 32,
        "kvcache_block_size": 256,
        "enable_cpu_offload": True,
        "gpu_memory_utilization": 0.95,
        "num_gpu_blocks": 0,
        "num_kv_buffers": 2,
        "num_transfer_streams": 1,
    }


class Model:
    """Loads the config and tokenizer at once, and the weights only when asked, so that bad input fails fast."""

    def __init__(
        self,
        name: str,
        device: str = "auto",
        threads: int | None = None,
        *,
        context: int | None = None,
        yarn_orig_ctx: int | None = None,
        system: str | None = None,
        instruction: str = INSTRUCTION,
        **flags: Any,
    ) -> None:
        self._fields = engine_fields(device=device, threads=threads, **flags)
        self.name, self.device, self.threads = name, self._fields["device"], threads
        try:
            if name.lower().endswith(".gguf"):
                raise ValueError(f"{name} is a GGUF file; give the model that it was made from, with --quantize")
            self.config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self.spec = ModelSpec.of(self.config)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except OSError as error:
            place = "folder" if Path(name).is_dir() else "name"
            raise OSError(f"no model could be loaded from the {place} '{name}': {error}") from error
        self._wording = tokenizer, system, instruction
        self.address = os.path.abspath(name) if os.path.isdir(name) else name  # by which a saved file finds it
        own = context_length(self.config)
        self.context = own if context is None else checks.integer("context", context, 1, checks.MAX_TOKENS)
        self.yarn_orig_ctx = None if yarn_orig_ctx is None else checks.integer("yarn_orig_ctx", yarn_orig_ctx, 1, own)
        if self.yarn_orig_ctx and (context or 0) <= self.yarn_orig_ctx:
            raise ValueError(f"--yarn-orig-ctx is {yarn_orig_ctx:,}, and needs a longer --context to stretch to")
        start = self.yarn_orig_ctx or own
        self.extended_to = self.context if self.context > start else None
        if self.extended_to:
            self.config = extended(self.config, self.context, self.yarn_orig_ctx)
            logger.warning(
                "The context of %s is extended from %s to %s tokens by YaRN, which can change its answers.",
                *(name, f"{start:,}", f"{self.context:,}"),
            )

    @functools.cached_property
    def chat(self) -> DocumentPrompt:
        return DocumentPrompt(*self._wording)

    def engine(self, tokens: int | None, **fields: Any) -> Engine:
        """Starts an engine for one request at a time, of up to `tokens`, or of as many as fit."""
        return self.shared_engine(tokens, **{"max_num_seqs": 1, "gpu_memory_utilization": 1.0} | fields)

    def shared_engine(self, tokens: int | None = None, **fields: Any) -> Engine:
        """Starts an engine for many requests at a time, as the server does."""
        return Engine(self.engine_config(tokens, **fields), self._wording[0])

    def engine_config(self, tokens: int | None = None, **fields: Any) -> Config:
        if tokens is None and self.context < context_length(self.config):
            tokens = self.context
        own: dict[str, Any] = {"hf_config": self.config, "max_model_len": tokens}
        return Config(self.name, **self._fields | own | fields)

    @property
    def dtype(self) -> torch.dtype | str:
        """The dtype that it computes in, or "auto" for the checkpoint's."""
        return DTYPES.get(self._fields["dtype"].upper(), torch.float32 if self.device.type == "cpu" else "auto")

    @functools.cached_property
    def weights(self) -> Any:
        """The transformers model by itself, for use with a SparseCache."""
        dtype, quantization = DTYPES.get(self._fields["dtype"].upper(), "auto"), self._fields["quantization"]
        return load_model(self.name, self.config, self.device, dtype, quantization=quantization)

    def encode_document(self, sources: Sources) -> list[int]:
        """Returns the tokens of a document, and refuses one that leaves no room for a question."""
        try:
            ids = self.chat.document("".join(sources.sections()), self.context)
            if len(ids) + len(self.chat.question("?")) < self.context:
                return ids
            count = f"{len(ids):,}"
        except ContextLengthError as error:
            count = f"over {error.prompt_tokens:,}"
        raise ValueError(
            f"the document has {count} tokens, and with a question needs to fit the context of {self.name}, which is "
            f"{self.context:,}; raise --context, choose another --model, or {sources.remedy()}"
        )

    def check_fits(self, what: str, tokens: int) -> None:
        if tokens > self.context:
            raise ValueError(
                f"{what} {tokens:,} tokens, and the context of {self.name} is {self.context:,}; --context extends that"
            )

    def tensor(self, ids: list[int]) -> torch.Tensor:
        return torch.tensor([ids], device=self.device)
