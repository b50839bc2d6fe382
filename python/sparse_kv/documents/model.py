"""A model as the commands use it: with the wording of a document and its questions."""

import functools
import os
from typing import Any

import torch

from sparse_kv.core.defaults import INSTRUCTION
from sparse_kv.documents.prompt import DocumentPrompt
from sparse_kv.documents.sources import Sources
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.model import Model
from sparse_kv.engine.request import ContextLengthError
from sparse_kv.engine.tokenizer import require_tokenizer
from sparse_kv.models.loader import load_model


class DocumentModel(Model):
    """A model that is asked about documents."""

    def __init__(self, name: str, system: str | None = None, instruction: str = INSTRUCTION, **options: Any) -> None:
        super().__init__(name, **options)
        require_tokenizer(self.tokenizer, "a document is text")
        self.chat = DocumentPrompt(self.tokenizer, system, instruction)
        self.address = os.path.abspath(self.name) if os.path.exists(self.name) else name  # by which an index finds it

    def engine(self, tokens: int | None, **options: Any) -> Engine:
        """Starts an engine for one request at a time, of up to `tokens`, or of as many as fit."""
        alone = {"max_model_len": tokens, "max_num_seqs": 1, "gpu_memory_utilization": 1.0}
        return Engine(self.with_options(**alone | options))

    @functools.cached_property
    def weights(self) -> Any:
        """The transformers model by itself, for use with a SparseCache."""
        return load_model(self.name, self.config, self.device, self.dtype, quantization=self.options.quantize)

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
