"""What the sparse prefill policies share."""

from typing import ClassVar

import torch

from sparse_kv.core import checks
from sparse_kv.ops import block_sparse
from sparse_kv.ops.history import History
from sparse_kv.ops.pattern import BLOCK, Pattern
from sparse_kv.ops.prefill import AttentionParams, Pairs
from sparse_kv.policies.base import PolicyContext, SparsePolicy, built_in


@built_in
class PrefillPolicy(SparsePolicy):
    """Chooses keys by head and by query, but prefills densely before `min_length` or with under a block of queries."""

    supports_decode = False
    # Per device type, the length from which the policy pays: bench/sparse_prefill.py.
    _min_lengths: ClassVar[dict[str, int]]
    _reads_every_row = False  # in order, so that a GPU's copies can start early

    def __init__(self, min_length: int | None) -> None:
        self.min_length = None if min_length is None else checks.integer("min_length", min_length)

    def select_blocks(self, available_blocks: list[int], ctx: PolicyContext) -> list[int]:
        """Returns every block, since the choice is finer, and differs by head and query."""
        return list(available_blocks)

    @torch.no_grad()
    def sparse_prefill_attention(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layer_id: int
    ) -> torch.Tensor:
        """Attends causally on [tokens, heads, head_dim], alike in every layer. The queries are the last tokens'."""
        checks.integer("layer_id", layer_id)
        checks.tensor("q", q, (None, None, None), device=None)
        checks.tensor("k", k, (None, None, q.shape[2]), (q.dtype,), q.device)
        checks.tensor("v", v, k.shape, (q.dtype,), q.device)
        if not q.numel() or not k.numel() or len(k) < len(q) or q.shape[1] % k.shape[1]:
            raise ValueError(
                f"q has shape {list(q.shape)}, and needs 1 to {len(k)} tokens and a multiple of {k.shape[1]} heads"
            )
        history, params = History.of(k, v), AttentionParams(q.shape[2] ** -0.5)
        with torch.cuda.device(q.device if q.is_cuda else -1):
            return self._attend(q, len(k) - len(q), history, params, len(k), True)[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def _pays(self, q: torch.Tensor, position: int) -> bool:
        least = self._min_lengths[q.device.type] if self.min_length is None else self.min_length
        return position + len(q) >= least and len(q) >= BLOCK

    def _attend(
        self, q: torch.Tensor, position: int, history: History, params: AttentionParams, size: int, last: bool
    ) -> tuple[torch.Tensor, Pairs]:
        """Attends a chunk, which may be a prompt's `last`. Also returns the pairs left out, as the heads' mean."""
        raise NotImplementedError


@built_in
class PatternPolicy(PrefillPolicy):
    """Prefills under a pattern of blocks and columns, which a subclass estimates."""

    def __init__(self, min_length: int | None, use_bsa: bool) -> None:
        super().__init__(min_length)
        self.use_bsa = checks.flag("use_bsa", use_bsa)

    def _attend(
        self, q: torch.Tensor, position: int, history: History, params: AttentionParams, size: int, last: bool
    ) -> tuple[torch.Tensor, float]:
        pattern = self._pattern(q, position, history, params) if self._pays(q, position) else None
        if pattern is None:
            return history.attend(q, position, params, size), 0
        return block_sparse.attend(q, pattern, history.needed_rows(pattern), params, self.use_bsa), pattern.left_out()

    def _pattern(self, q: torch.Tensor, position: int, history: History, params: AttentionParams) -> Pattern | None:
        """Estimates a chunk's pattern, or returns None to attend everything."""
        raise NotImplementedError
