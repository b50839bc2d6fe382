"""MInference: per head, the columns and diagonals that a chunk's last queries attend most."""

from typing import ClassVar

import torch

from sparse_kv.core import checks
from sparse_kv.ops import vertical_slash
from sparse_kv.ops.history import History
from sparse_kv.ops.pattern import Pattern
from sparse_kv.ops.prefill import AttentionParams
from sparse_kv.policies.base import built_in
from sparse_kv.policies.prefill import PatternPolicy


@built_in
class MInferencePolicy(PatternPolicy):
    """Prefills over the columns and diagonals that a chunk's last queries attend most. See docs/policies.md."""

    _min_lengths: ClassVar = {"cpu": 4096, "cuda": 32768}

    def __init__(
        self,
        vertical_size: int = 1000,
        slash_size: int = 6096,
        adaptive_budget: float | None = 0.3,
        num_sink_tokens: int = 30,
        num_recent_diags: int = 100,
        *,
        min_length: int | None = None,
        use_bsa: bool = True,
    ) -> None:
        self.vertical_size = checks.integer("vertical_size", vertical_size)
        self.slash_size = checks.integer("slash_size", slash_size)
        self.adaptive_budget = (
            None if adaptive_budget is None else checks.number("adaptive_budget", adaptive_budget, 0, 1, above=True)
        )
        self.num_sink_tokens = checks.integer("num_sink_tokens", num_sink_tokens)
        self.num_recent_diags = checks.integer("num_recent_diags", num_recent_diags)
        super().__init__(min_length, use_bsa)

    def _pattern(self, q: torch.Tensor, position: int, history: History, params: AttentionParams) -> Pattern | None:
        end, columns, diagonals = position + len(q), self.vertical_size, self.slash_size
        if self.adaptive_budget is not None:
            budget = round(self.adaptive_budget * end)
            columns, diagonals = budget // 5, budget - budget // 5
        if self.adaptive_budget == 1 or max(columns, diagonals) >= end:
            return None
        last = q[-vertical_slash.LAST_QUERIES :]
        by_key, by_distance = vertical_slash.sums(last, history.all_keys(end), params.scale, params.softcap)
        return vertical_slash.pattern_of(
            vertical_slash.best(by_key, columns, self.num_sink_tokens),
            vertical_slash.best(by_distance, diagonals, self.num_recent_diags),
            position,
            len(q),
        )
