"""Importance: the attention that tokens get from a prompt's last queries. DYNAMIC anchors and preselection use it."""

import torch

from sparse_kv.cache.kv_cache import KVCache, RowReader
from sparse_kv.cache.sequence import Sequence
from sparse_kv.ops import importance
from sparse_kv.ops.importance import LAST_QUERIES


def keep_queries(sequence: Sequence, layer: int, past: int, q: torch.Tensor) -> None:
    """Remembers a prompt's last queries. Its last chunk may be short, so they can come from several."""
    end, earlier = sequence.last_queries.get(layer, (0, q[:0]))
    earlier = earlier[: len(earlier) - (end - past)] if 0 <= end - past < len(earlier) else q[:0]
    sequence.last_queries[layer] = (past + len(q), torch.cat([earlier.to(q), q[-LAST_QUERIES:]])[-LAST_QUERIES:])


def compute_importance(cache: KVCache, sequence: Sequence, layer: int) -> None:
    """Works out a layer's importance from the queries that prefill kept, and applies it."""
    (end, q), reader = sequence.last_queries[layer], RowReader(cache, sequence)
    totals = importance.importance(
        q, lambda: (rows[0] for rows in reader.pieces(layer, 0, end, q)), end, cache.params[layer]
    )
    apply_importance(cache, sequence, layer, totals)


def add_importance(cache: KVCache, sequence: Sequence, layer: int, totals: torch.Tensor) -> None:
    """Adds [tokens, q_heads] to the first tokens' importance."""
    batch = sequence.as_batch(len(totals))._replace(trusted=True)
    cache.run(cache.store.native.add_importance(batch, layer, totals.cpu()[None], 0))


def apply_importance(
    cache: KVCache, sequence: Sequence, layer: int, totals: torch.Tensor, join_last_layer: bool = True
) -> None:
    """Makes DYNAMIC anchors and preselects blocks from [tokens, q_heads], replacing those of an earlier prompt."""
    options, size = cache.options, cache.options.block_size
    if options.anchor_type == "DYNAMIC":
        sequence.native.clear_importance(layer)
        add_importance(cache, sequence, layer, totals)
    if not options.preselect_block:
        return
    blocks = max(0, len(totals) // size - (options.local_windows_len or 0) // size)
    best = importance.preselect(totals, size, blocks, options.preselect_block_count)
    changed = {layer: best}
    if join_last_layer and layer == cache.shape.layers - 1:
        others = {i: own for i, (among, own) in sequence.preselected.items() if among == blocks and i != layer}
        changed |= {i: importance.join(own, best) for i, own in others.items()}
    for i, chosen in changed.items():
        sequence.preselected[i] = (blocks, chosen)
        sequence.native.preselect(i, chosen, blocks)
