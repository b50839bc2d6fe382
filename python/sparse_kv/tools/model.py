"""A language model with its chat template, as the commands use it."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from sparse_kv.core import checks
from sparse_kv.core.pool import new_pool
from sparse_kv.hf.attention import NAME
from sparse_kv.hf.forward import last_logits
from sparse_kv.hf.support import Traits
from sparse_kv.tools.chat import Chat

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Tokens through the model at a time: few enough for the CPU's caches, or enough to fill a GPU.
CHUNKS = {"cpu": 1024, "cuda": 8192}

Progress = Callable[[int], None]  # told how many more tokens are done


class Model:
    """Loads the config and tokenizer at once, and the weights when first needed, so that bad input fails fast."""

    def __init__(self, name: str, device: str = "auto", threads: int | None = None) -> None:
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.name, self.device, self.threads = name, checks.device("device", device), threads
        torch.set_num_threads(new_pool("threads", threads).threads)
        try:
            self.config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self.traits = Traits.of(self.config)
            self.chat = Chat(transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False))
        except OSError as error:
            place = "folder" if Path(name).is_dir() else "name"
            raise OSError(f"no model could be loaded from the {place} '{name}': {error}") from error
        self._weights: Any = None

    @property
    def weights(self) -> Any:
        if self._weights is None:
            # Most CPUs multiply 16-bit matrices many times slower than 32-bit ones.
            dtype = torch.float32 if self.device.type == "cpu" else "auto"
            loaded = transformers.AutoModelForCausalLM.from_pretrained(self.name, dtype=dtype, attn_implementation=NAME)
            self._weights = loaded.to(self.device).eval()
        return self._weights

    @property
    def context(self) -> int:
        return getattr(self.config.get_text_config(decoder=True), "max_position_embeddings", None) or checks.MAX_TOKENS

    def check_fits(self, what: str, tokens: int) -> None:
        if tokens > self.context:
            raise ValueError(f"{what} {tokens:,} tokens, and the context of {self.name} is {self.context:,}")

    def tensor(self, ids: list[int]) -> torch.Tensor:
        return torch.tensor([ids], device=self.device)

    def read(self, cache: Any, ids: list[int], progress: Progress | None = None) -> torch.Tensor:
        """Prefills in chunks, and returns the last token's logits, [1, vocabulary]."""
        size = CHUNKS[self.device.type]
        # Under LongRoPE the first call decides the table for all that follow.
        first = max(size, (self.traits.rope_switch or 0) + 1)
        edges = [0, *range(first, len(ids), size), len(ids)]
        for begin, end in itertools.pairwise(edges):
            logits = last_logits(self.weights, cache, self.tensor(ids[begin:end]))
            if progress:
                progress(end - begin)
        return logits
