"""Sliding-window layers whose heads differ from those of the KV cache, as Gemma 4's do.

Such a layer keeps only its window, as recurrent state of a fixed size, on the model's device and in its dtype. So
forks, checkpoints, graphs and saved files treat the model as a hybrid.
"""

import torch
from torch.nn import functional

from sparse_kv.models.recurrent import WindowState
from sparse_kv.ops import prefill
from sparse_kv.ops.prefill import AttentionParams

# A token's row ends in this many channels that are 1 unless it is padding. One would do, but would misalign the rows.
FLAG_CHANNELS = 8
MIN_QUERIES = 256  # at a time


def pack(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """Lays each token's query, key, value and flags side by side: [batch, tokens, channels]."""
    flags = q.new_ones(1, 1, 1) if mask is None else mask[:, -q.shape[1] :, None].to(q)
    return torch.cat([q.flatten(2), k.flatten(2), v.flatten(2), flags.expand(*q.shape[:2], FLAG_CHANNELS)], 2)


def attend(
    state: WindowState, packed: torch.Tensor, q_heads: int, head_dim: int, params: AttentionParams
) -> torch.Tensor:
    """Adds `pack`'s tokens to a layer's window, and returns their attention, [batch, tokens, q_heads, head_dim]."""
    rows = state.append(packed[:, :, q_heads * head_dim :], params.sliding)
    k, v = rows[:, :, :-FLAG_CHANNELS].unflatten(2, (2, -1, head_dim)).permute(2, 0, 3, 1, 4)
    q = packed[:, :, : q_heads * head_dim].unflatten(2, (k.shape[1], -1, head_dim)).transpose(1, 2)
    real, group, parts = rows[:, :, -1] > 0, q.shape[3], []
    position = rows.shape[1] - packed.shape[1]
    for some in q.split(max(MIN_QUERIES, params.sliding // 2), 2):
        count = some.shape[2]
        keys = slice(max(0, position + 1 - params.sliding), position + count)
        visible = real[:, None, keys]
        if count > 1:
            visible = visible & prefill.band(
                count, keys.stop - keys.start, position - keys.start, params.sliding, q.device
            )
            visible = visible.repeat_interleave(group, 1)
        out = functional.scaled_dot_product_attention(
            some.flatten(2, 3), k[:, :, keys], v[:, :, keys], visible[:, None], scale=params.scale
        )
        parts.append(out.unflatten(2, (count, group)).transpose(1, 2).flatten(2, 3))
        position += count
    # Padding may see no key at all.
    return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).where(real[:, -packed.shape[1] :, None, None], 0)
