"""A cache for scoring: it takes another's tokens without the model, and is fed many decode steps in one call."""

import torch

from sparse_kv.attention import Attention
from sparse_kv.hf.cache import SparseCache
from sparse_kv.hf.session import Session
from sparse_kv.ops.prefill import Scoring


class ForcedSession(Session):
    stepwise = False  # each token of a call is a decode step of its own
    masses: list[torch.Tensor] | None = None  # if a list, it collects each decode step's kept attention

    def take_from(self, source: Session, like: torch.Tensor) -> None:
        """Appends the tokens that one unpadded row of `source` has beyond ours."""
        if source.attention is None:
            raise RuntimeError("the source cache is empty")
        shape = source.attention.store.shape
        q, k = (like.new_empty(1, 0, heads, shape.head_dim) for heads in (shape.q_heads, shape.kv_heads))
        attention = self.open(q, k)
        for layer in range(shape.layers):
            past = self.seen
            for keys, values in source.attention.pieces(layer, 0, past, source.seen, like):
                attention.write(layer, 0, past, keys, values)
                past += len(keys)
        if self.options.needs_importance:
            attention.rows[0].last_queries = dict(source.attention.rows[0].last_queries)
        self.scorings, self.inputs.long_rope = dict(source.scorings), source.inputs.long_rope
        self.inputs.clear()
        self._finish(source.seen - self.seen, decoding=False)
        self.states.restore(source.states.tensors(), self.seen, like.device)

    def _decodes(self, tokens: int) -> bool:
        return tokens == 1 or self.stepwise

    def _decode(
        self, attention: Attention, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        self.judge()
        steps = []
        for i in range(q.shape[1]):
            mass = None
            if self.masses is not None:
                self.masses.append(mass := torch.empty(len(q), q.shape[2], dtype=torch.float32, device="cpu"))
            steps.append(attention.decode(layer, -1, q[:, i], k[:, i], v[:, i], scoring, mass=mass))
        return torch.stack(steps, 1)


class ForcedCache(SparseCache):
    _session_type = ForcedSession
    _session: ForcedSession
