"""Attention for one step's packed batch."""

import functools
import itertools
from collections.abc import Sequence

import torch

from sparse_kv.attention import Row
from sparse_kv.core import pool
from sparse_kv.engine.context import get_context, set_context
from sparse_kv.engine.offload import OffloadedAttention
from sparse_kv.engine.orders import Chunk
from sparse_kv.ops.history import History
from sparse_kv.ops.prefill import Scoring


class Packed:
    """The rows that are `together` come first, and take one decode step.

    The rest follow one by one: prompts, and dense decodes that read their blocks on the model's device.
    """

    def __init__(self, attention: OffloadedAttention, together: list[Row], rest: Sequence[tuple[Chunk, Row]]) -> None:
        self._attention, self._together, self._rest = attention, together, rest
        self._unwritten: list[tuple[int, Chunk, Row, torch.Tensor, torch.Tensor]] = []

    def __call__(self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        attention, context, parts = self._attention, get_context(), []
        context.prev_kv_chunks = []
        if begin := len(self._together):
            attention.rows, attention.names = self._together, ()
            parts.append(attention.decode(layer, -1, q[:begin], k[:begin], v[:begin], scoring))
        for chunk, row in self._rest:
            own = [x[begin : begin + len(chunk.token_ids)] for x in (q, k, v)]
            begin += len(chunk.token_ids)
            attention.rows, attention.names = [row], attention.final_blocks(chunk.blocks, chunk.past)
            if chunk.is_decode:
                parts.append(self._streamed(layer, chunk, row, own, scoring))
            else:
                _describe_chunk(chunk)
                remaining = chunk.num_prompt_tokens - chunk.end
                parts.append(attention.prefill(layer, 0, chunk.past, own[0], own[1], own[2], scoring, remaining))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def finish(self) -> None:
        for layer, chunk, row, k, v in self._unwritten:
            self._attention.rows, self._attention.names = [row], ()
            self._attention.write(layer, 0, chunk.past, k, v)

    def _streamed(self, layer: int, chunk: Chunk, row: Row, own: list[torch.Tensor], scoring: Scoring) -> torch.Tensor:
        """A write waits for the GPU, so it is put off. The host then runs ahead, and the ring never drains."""
        q, k, v = own
        self._unwritten.append((layer, chunk, row, k.clone(), v.clone()))
        stored = functools.partial(self._attention.pieces, layer, 0, like=q)
        return History(k, v, chunk.past, stored, lambda *_: ()).attend(q, chunk.past, scoring, len(q))


def describe(
    attention: OffloadedAttention, layer: int, batch: Sequence[tuple[Chunk, Row]], device: torch.device, offload: bool
) -> None:
    """Sets the context. Its tables name the store's own blocks, as policies see them, so the blocks are taken first."""
    size, chunks = attention.options.block_size, [chunk for chunk, _ in batch]
    tables, slots = [], []
    for chunk, row in batch:
        attention.rows = [row]
        claim = attention.store.native.claim(attention.batch(0, 1, chunk.past), layer, len(chunk.token_ids), False)
        pool.run(attention.workers, claim)
        stretches = row.sequence.stretches(0, -(-chunk.end // size))
        tables.append(table := [first + i for first, count in stretches for i in range(count)])
        slots += [table[position // size] * size + position % size for position in range(chunk.past, chunk.end)]
    counts, ends, width = (
        [len(chunk.token_ids) for chunk in chunks],
        [chunk.end for chunk in chunks],
        max(map(len, tables)),
    )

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
        offload_engine=attention.blocks if offload else None,
        decode_pos_in_block=position,
        decode_start_pos_in_block=position,  # each token goes to the host in its own step
    )
    if prompts:
        _describe_chunk(prompts[0])


def _describe_chunk(chunk: Chunk) -> None:
    context = get_context()
    context.is_chunked_prefill = len(chunk.token_ids) < chunk.num_prompt_tokens
    context.prev_kv_ranges = [(0, chunk.past)] if chunk.past else []
    context.chunk_offset, context.chunked_seq = chunk.past, chunk if context.is_chunked_prefill else None
    context.prev_kv_chunks = []
