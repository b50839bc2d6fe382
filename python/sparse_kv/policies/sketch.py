"""SparseCache's own selection, as a policy."""

from typing import Any, Literal

from sparse_kv.core import checks
from sparse_kv.core.options import BY_LENGTH
from sparse_kv.policies.base import PolicyContext, SparsePolicy, built_in


@built_in
class SketchPolicy(SparsePolicy):
    """Decodes from `budget` single tokens, found from the sketch of the keys."""

    supports_prefill = False

    def __init__(self, budget: int | Literal["auto"] = "auto") -> None:
        self.budget = budget if budget == "auto" else checks.integer("budget", budget, 1)

    def select_blocks(self, available_blocks: list[int], ctx: PolicyContext) -> list[int]:
        """Returns every block, since a token can come from any."""
        return list(available_blocks)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(budget={self.budget!r})"

    def _native(self, block_size: int) -> dict[str, Any]:
        budget = BY_LENGTH if self.budget == "auto" else self.budget
        return {"anchor_type": "SKETCH", "block_selection_mode": "SEPARATE", "budget": budget}
