"""Checks on the positions and the mask that a model's call comes with."""

from collections.abc import Sequence

import torch

from sparse_kv.core import checks


class Inputs:
    """The padding of the running call, and what later calls must agree with."""

    def __init__(self, rope_switch: int | None) -> None:
        self._rope_switch = rope_switch
        self.long_rope = False  # the cached keys used LongRoPE's long table
        self.token_ids: torch.Tensor | None = None  # [batch, tokens]: the first ones, if a file has named them
        self.offsets: list[int] = []  # of each sequence's rotary positions, if an image has taken fewer than its tokens
        self.real: torch.Tensor | None = None  # which of the current call's tokens are not padding, if any are
        self._unscanned: torch.Tensor | None = None  # the whole mask, until it has been checked for gaps

    def clear(self) -> None:
        self.real = self._unscanned = None

    def truncate(self, position: int) -> None:
        self.token_ids = None if self.token_ids is None else self.token_ids[:, :position]
        self.offsets = self.offsets if position else []

    def select(self, rows: Sequence[int]) -> None:
        self.token_ids = None if self.token_ids is None else self.token_ids[list(rows)]
        self.offsets = [self.offsets[b] for b in rows] if self.offsets else []

    def take_offsets(self, offsets: list[int], sequences: int) -> None:
        """Keeps the offsets of the model's rotary positions, repeated for beams as the model repeats them."""
        fitting = any(offsets) and sequences % len(offsets) == 0
        self.offsets = [x for x in offsets for _ in range(sequences // len(offsets))] if fitting else []

    def counts(self, tokens: int, sequences: int) -> list[int]:
        """Returns how many of the call's tokens each sequence stores."""
        return [tokens] * sequences if self.real is None else self.real.sum(1).tolist()

    def kept(self, device: torch.device) -> torch.Tensor | None:
        """Returns the places of the stored tokens in the flattened batch, or None for all."""
        return None if self.real is None else self.real.flatten().nonzero()[:, 0].to(device)

    def read(
        self, mask: torch.Tensor | None, positions: torch.Tensor | None, tokens: int, seen: int, lengths: Sequence[int]
    ) -> None:
        """Checks a call of `tokens` after `seen`, of which each sequence has stored `lengths`."""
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
        """Refuses padding inside a sliding window, which counts it while the store has none."""
        mask = self._unscanned
        if mask is not None and 0 < sliding < mask.shape[1]:
            if (mask[:, 1:] & ~mask[:, :-1] & (mask.cumsum(1)[:, :-1] > 0)).any():
                raise ValueError("attention_mask has padding between tokens, and a sliding window needs it at the ends")
            self._unscanned = None

    def check_prompt(self, prompt: torch.Tensor | None, end: int) -> None:
        """Refuses a prompt that differs from the known tokens, which `generate` would skip without a look."""
        known = self.token_ids
        # Only the call that ends where the prompt does continues it. Another prompt may hold only the new tokens.
        if known is None or prompt is None or prompt.shape[1:] != (end,) or len(known) % len(prompt):
            return
        prompt = prompt[:, : known.shape[1]].cpu().repeat_interleave(len(known) // len(prompt), 0)  # as for beams
        if len(differences := (prompt != known).any(0).nonzero()):
            first = int(differences[0])
            raise ValueError(
                f"the prompt differs from the cache's token_ids at token {first}; call the cache's "
                f"truncate({first}) to keep what they share, or start a new cache"
            )

    def _check_positions(
        self, positions: torch.Tensor, mask: torch.Tensor | None, seen: int, lengths: Sequence[int]
    ) -> None:
        """Refuses positions that go back over stored tokens. They may jump ahead, as they do past padding."""
        positions = positions.reshape(-1, positions.shape[-1])[-len(lengths) :].cpu().expand(len(lengths), -1)
        counted = (
            positions if mask is None else positions.where(mask[:, -positions.shape[1] :].cpu(), checks.MAX_TOKENS)
        )
        offsets = self.offsets or [0] * len(lengths)
        for first, length, offset in zip(counted.amin(1).tolist(), lengths, offsets, strict=True):
            if first < length + min(0, offset):
                raise ValueError(
                    f"position_ids start at {first}, and the cache already holds {length} tokens. The input must "
                    "continue them: truncate the cache first; pass use_cache=True if the model's config turns it "
                    "off; or leave out prefill_chunk_size, which transformers 5.17 applies from the first token"
                )
        self._check_rope(int(positions.max()) + 1, seen)

    def _check_rope(self, end: int, seen: int) -> None:
        """Refuses a change of LongRoPE's table: keys rotated with one mean nothing to the other's queries."""
        switch = self._rope_switch
        long_rope = switch is not None and end > switch
        if seen and long_rope != self.long_rope:
            raise ValueError(
                f"this model's LongRoPE changes its table after {switch} positions, and the cached keys used the other "
                f"one. Start a new cache whose first call has more than {switch} tokens, or stay below that"
            )
        self.long_rope = long_rope
