"""One forward pass's facts, for users' hooks and policies."""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from sparse_kv.attention.batch import BatchEntry
from sparse_kv.cache.kv_cache import KVCache
from sparse_kv.engine.commands import ScheduledChunk


@dataclass
class Context:
    """The facts of a forward pass. Sequences lie end to end, decodes first. docs/engine.md explains each field."""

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
    """Each thread's context, and what makes its tensors if nobody has asked for them yet."""

    def __init__(self) -> None:
        self.context = Context()
        self.tensors: Callable[[], dict[str, torch.Tensor]] | None = None


_current = _Current()


def get_context() -> Context:
    if _current.tensors is not None:
        vars(_current.context).update(_current.tensors())
        _current.tensors = None
    return _current.context


def reset_context() -> None:
    set_context(False)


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
    prev_kv_ranges = list(prev_kv_ranges or ())
    _current.context, _current.tensors = Context(**locals()), None


def describe(
    cache: KVCache, chunks: Sequence[ScheduledChunk], entries: Sequence[BatchEntry], device: torch.device, offload: Any
) -> None:
    """Sets the context of a step. Its tables name the store's own blocks, so the new tokens' blocks are taken first."""
    size, counts, ends = cache.options.block_size, [len(x.token_ids) for x in chunks], [x.end for x in chunks]
    runs = []
    for chunk, (sequence, *_) in zip(chunks, entries, strict=True):
        cache.run(cache.store.native.claim(sequence.as_batch(chunk.past), 0, len(chunk.token_ids), False))
        runs.append(sequence.native.block_runs(0, -(-chunk.end // size)))

    def tensors() -> dict[str, torch.Tensor]:
        tables = [[block for first, count in own for block in range(first, first + count)] for own in runs]
        spans = zip(chunks, tables, strict=True)
        values = {
            "cu_seqlens_q": [0, *itertools.accumulate(counts)],
            "cu_seqlens_k": [0, *itertools.accumulate(ends)],
            "slot_mapping": [table[at // size] * size + at % size for x, table in spans for at in range(x.past, x.end)],
            "context_lens": ends,
            "block_tables": [table + [-1] * (-(-max(ends) // size) - len(table)) for table in tables],
        }
        return {name: torch.tensor(each, dtype=torch.int32, device=device) for name, each in values.items()}

    prompts = [chunk for chunk in chunks if not chunk.is_decode]
    _current.tensors = tensors
    _current.context = own = Context(
        bool(prompts), max_seqlen_q=max(counts), max_seqlen_k=max(ends), offload_engine=offload
    )
    # The two are equal, since each token goes to the host in its own step.
    own.decode_pos_in_block = own.decode_start_pos_in_block = chunks[0].past % size if chunks[0].is_decode else 0
    if prompts:
        describe_chunk(prompts[0])


def describe_chunk(chunk: ScheduledChunk) -> None:
    """Sets the fields that describe the prompt being attended."""
    context = _current.context
    context.is_chunked_prefill = len(chunk.token_ids) < chunk.num_prompt_tokens
    context.prev_kv_ranges = [(0, chunk.past)] if chunk.past else []
    context.chunk_offset, context.chunked_seq = chunk.past, chunk if context.is_chunked_prefill else None
    context.prev_kv_chunks = []


def describe_piece(piece: torch.Tensor) -> None:
    _current.context.prev_kv_chunks = [(piece[0], piece[1])]
