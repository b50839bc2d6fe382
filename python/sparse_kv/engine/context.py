"""One forward pass's facts, for users' hooks and policies."""

import itertools
import threading
from collections.abc import Sequence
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
    """Each thread's context."""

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


def describe(
    cache: KVCache, chunks: Sequence[ScheduledChunk], entries: Sequence[BatchEntry], device: torch.device, offload: Any
) -> None:
    """Sets the context of a step. Its tables name the store's own blocks, so the new tokens' blocks are taken first."""
    size, tables, slots = cache.options.block_size, [], []
    for chunk, (sequence, *_) in zip(chunks, entries, strict=True):
        cache.run(cache.store.native.claim(sequence.as_batch(chunk.past), 0, len(chunk.token_ids), False))
        runs = sequence.native.block_runs(0, -(-chunk.end // size))
        tables.append(table := [block for first, count in runs for block in range(first, first + count)])
        slots += [table[position // size] * size + position % size for position in range(chunk.past, chunk.end)]
    counts, ends, width = [len(x.token_ids) for x in chunks], [x.end for x in chunks], max(map(len, tables))

    def tensor(values: list[int] | list[list[int]]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    prompts = [chunk for chunk in chunks if not chunk.is_decode]
    position = chunks[0].past % size if chunks[0].is_decode else 0
    set_context(
        bool(prompts),
        tensor([0, *itertools.accumulate(counts)]),
        tensor([0, *itertools.accumulate(ends)]),
        max(counts),
        max(ends),
        tensor(slots),
        tensor(ends),
        tensor([table + [-1] * (width - len(table)) for table in tables]),
        offload_engine=offload,
        decode_pos_in_block=position,
        decode_start_pos_in_block=position,  # each token goes to the host in its own step
    )
    if prompts:
        describe_chunk(prompts[0])


def describe_chunk(chunk: ScheduledChunk) -> None:
    """Sets the fields that describe the prompt being attended."""
    context = get_context()
    context.is_chunked_prefill = len(chunk.token_ids) < chunk.num_prompt_tokens
    context.prev_kv_ranges = [(0, chunk.past)] if chunk.past else []
    context.chunk_offset, context.chunked_seq = chunk.past, chunk if context.is_chunked_prefill else None
    context.prev_kv_chunks = []
