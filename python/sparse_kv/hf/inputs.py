"""Checks on the positions and the mask that a model's call comes with."""

from collections.abc import Sequence

import torch

from sparse_kv.core import checks


class Inputs:
    def __init__(self, rope_switch: int | None) -> None:
        self._rope_switch = rope_switch
        self.long_rope = False  # the cached keys used LongRoPE's long table
        self.real: torch.Tensor | None = None  # which of the current call's tokens are not padding, if any are
        self._unscanned: torch.Tensor | None = None  # the whole mask, until it has been checked for gaps

    def clear(self) -> None:
        self.real = self._unscanned = None

    def read(
        self, mask: torch.Tensor | None, positions: torch.Tensor | None, tokens: int, seen: int, lengths: Sequence[int]
    ) -> None:
        """For a call of `tokens` after `seen`, of which each row has stored `lengths`."""
        if positions is not None:
            self._check_positions(positions, mask, seen, lengths)
        if mask is None:
            return
        checks.tensor("attention_mask", mask, (len(lengths), seen + tokens), (torch.bool,), None)
        if mask[:, :seen].sum(1).tolist() != lengths:
            raise ValueError("attention_mask differs, for tokens that are already cached, from the one they came with")
        new = mask[:, seen:].cpu()
        self.real = None if new.all() else new
        self._unscanned = None if self.real is None and min(lengths) == seen else mask

    def check_window(self, sliding: int) -> None:
        """A sliding window counts padding, and the store has none."""
        mask = self._unscanned
        if mask is not None and 0 < sliding < mask.shape[1]:
            if (mask[:, 1:] & ~mask[:, :-1] & (mask.cumsum(1)[:, :-1] > 0)).any():
                raise ValueError("attention_mask has padding between tokens, and a sliding window needs it at the ends")
            self._unscanned = None

    def _check_positions(
        self, positions: torch.Tensor, mask: torch.Tensor | None, seen: int, lengths: Sequence[int]
    ) -> None:
        """Positions may jump ahead, as they do past padding, but must not go back over stored tokens."""
        positions = positions.reshape(-1, positions.shape[-1])[-len(lengths) :].cpu().expand(len(lengths), -1)
        counted = (
            positions if mask is None else positions.where(mask[:, -positions.shape[1] :].cpu(), checks.MAX_TOKENS)
        )
        for first, length in zip(counted.amin(1).tolist(), lengths, strict=True):
            if first < length:
                raise ValueError(
                    f"position_ids start at {first}, and the cache already holds {length} tokens. The input must "
                    "continue them: truncate the cache first, or leave out prefill_chunk_size, which transformers "
                    "5.17 applies from the first token"
                )
        self._check_rope(int(positions.max()) + 1, seen)

    def _check_rope(self, reach: int, seen: int) -> None:
        """Keys rotated with one of LongRoPE's tables mean nothing to queries rotated with the other."""
        switch = self._rope_switch
        long_rope = switch is not None and reach > switch
        if seen and long_rope != self.long_rope:
            raise ValueError(
                f"this model's LongRoPE changes its table after {switch} positions, and the cached keys used the other "
                f"one. Start a new cache whose first call has more than {switch} tokens, or stay below that"
            )
        self.long_rope = long_rope
