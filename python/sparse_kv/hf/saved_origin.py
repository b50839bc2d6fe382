"""How a SparseCache came about, which a saved file must record: its options, and the model that filled it."""

import inspect
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedModel

# The constructor's arguments that decide results. The others belong to a process: threads, device, logging.
KEPT_ARGUMENTS = (
    "budget",
    "anchor_type",
    "anchor_num",
    "block_selection_mode",
    "local_windows_len",
    "topk",
    "dense_layer_num",
    "layer_step",
    "token_step",
    "preselect_block",
    "preselect_block_count",
    "prefill_chunk_size",
    "max_seq_len",
)


@dataclass(frozen=True)
class Origin:
    arguments: Mapping[str, Any]
    model: "weakref.ref[Any] | None" = None  # a cache must not keep a model's memory alive
    token_ids: torch.Tensor | None = None  # [batch, tokens]: the first ones, if a file has named them

    @classmethod
    def of(cls, given: Mapping[str, Any], left_out: object) -> "Origin":
        return cls({name: given[name] for name in KEPT_ARGUMENTS if given[name] is not left_out})

    def with_caller(self) -> "Origin":
        """transformers never shows a cache its model. During a forward pass, that is the nearest one on the stack."""
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), PreTrainedModel):
                return replace(self, model=weakref.ref(frame.f_locals["self"]))
            frame = frame.f_back
        return self

    def truncate(self, length: int) -> "Origin":
        return self if self.token_ids is None else replace(self, token_ids=self.token_ids[:, :length])

    def select(self, rows: Sequence[int]) -> "Origin":
        return self if self.token_ids is None else replace(self, token_ids=self.token_ids[list(rows)])
