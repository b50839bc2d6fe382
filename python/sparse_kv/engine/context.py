"""One forward pass's facts, for the engine's layers and for users' hooks and policies."""

import threading
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Context:
    """Sequences are packed end to end, decodes first. docs/engine.md explains each field."""

    is_prefill: bool = False
    cu_seqlens_q: torch.Tensor | None = None
    cu_seqlens_k: torch.Tensor | None = None
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0
    slot_mapping: torch.Tensor | None = None
    context_lens: torch.Tensor | None = None
    block_tables: torch.Tensor | None = None
    is_chunked_prefill: bool = False
    prev_kv_ranges: list[tuple[int, int]] = field(default_factory=list)
    chunk_offset: int = 0
    offload_engine: Any = None
    prev_kv_chunks: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    chunked_seq: Any = None
    decode_pos_in_block: int = 0
    decode_start_pos_in_block: int = 0


class _Current(threading.local):
    def __init__(self) -> None:
        self.context = Context()


_current = _Current()


def get_context() -> Context:
    return _current.context


def reset_context() -> None:
    _current.context = Context()


def set_context(
    is_prefill: bool,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    slot_mapping: torch.Tensor | None = None,
    context_lens: torch.Tensor | None = None,
    block_tables: torch.Tensor | None = None,
    is_chunked_prefill: bool = False,
    prev_kv_ranges: list[tuple[int, int]] | None = None,
    chunk_offset: int = 0,
    offload_engine: Any = None,
    chunked_seq: Any = None,
    decode_pos_in_block: int = 0,
    decode_start_pos_in_block: int = 0,
) -> None:
    """Replaces this thread's context."""
    _current.context = Context(
        is_prefill,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        slot_mapping,
        context_lens,
        block_tables,
        is_chunked_prefill,
        list(prev_kv_ranges or ()),
        chunk_offset,
        offload_engine,
        [],
        chunked_seq,
        decode_pos_in_block,
        decode_start_pos_in_block,
    )
