"""What each head of a prefill chunk attends: blocks of keys per block of queries, and single columns.

Blocks are counted from the start of the sequence, wherever the chunk begins.
"""

from typing import NamedTuple

import torch

BLOCK = 128


def block_span(position: int, tokens: int) -> range:
    """Returns the blocks that these tokens lie in."""
    return range(position // BLOCK, -(-(position + tokens) // BLOCK))


class Pattern(NamedTuple):
    """The earlier keys that each block of queries attends. A block always attends itself too, causally."""

    position: int  # of the first query
    tokens: int
    blocks: torch.Tensor  # bool [q_heads, query blocks, key blocks]
    columns: torch.Tensor | None = None  # int64 [q_heads, count], ascending: keys for all later query blocks

    @property
    def span(self) -> range:
        return block_span(self.position, self.tokens)

    def queries(self, block: int) -> slice:
        """Returns the place of a block's queries among the chunk's."""
        return slice(max(0, block * BLOCK - self.position), min(self.tokens, (block + 1) * BLOCK - self.position))

    def earlier(self, block: int, begin: int, end: int) -> torch.Tensor:
        """Marks the keys of [begin, end), whole earlier blocks, that a block's queries see: bool [q_heads, keys]."""
        seen = self.blocks[:, block - self.span.start, begin // BLOCK : end // BLOCK].repeat_interleave(BLOCK, 1)
        if self.columns is None:
            return seen
        places = (self.columns - begin + 1).clamp_(0, end - begin + 1)  # those outside land on either margin
        return torch.nn.functional.pad(seen, (1, 1)).scatter_(1, places, True)[:, 1:-1]

    def needed(self, size: int) -> list[bool]:
        """Says for each stretch of `size` keys whether any head reads from that stretch."""
        blocks = self.blocks.flatten(0, 1).any(0)
        blocks[self.span.start :].fill_(True)
        keys = blocks.repeat_interleave(BLOCK)
        if self.columns is not None:
            keys.index_fill_(0, self.columns.flatten(), True)
        return torch.nn.functional.pad(keys, (0, -len(keys) % size)).view(-1, size).any(1).tolist()

    def left_out(self) -> float:
        """Counts the pairs of a query and an earlier key that are not attended, as a mean over the heads."""
        device, total = self.blocks.device, self.blocks.new_zeros((), dtype=torch.float64)
        missing = torch.full(self.blocks[:, 0].shape, BLOCK, dtype=torch.float32, device=device)  # per key block
        if self.columns is not None:
            missing.scatter_add_(1, self.columns // BLOCK, missing.new_full(self.columns.shape, -1))
        span, keys = (
            torch.arange(self.span.start, self.span.stop, device=device),
            torch.arange(self.span.stop, device=device),
        )
        for blocks, own in zip(self.blocks.split(BLOCK, 1), span.split(BLOCK), strict=True):
            queries = ((own + 1) * BLOCK).clamp(max=self.position + self.tokens) - (own * BLOCK).clamp(
                min=self.position
            )
            skipped = torch.where(~blocks & (keys < own[:, None]), missing[:, None], 0)
            total += (skipped.sum(2).double() * queries).sum()
        return total.item() / len(self.blocks)
