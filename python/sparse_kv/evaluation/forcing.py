"""A cache for scoring and benchmarks: it takes rows without the model, and many decode steps in one call."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from sparse_kv.attention.backend import AttentionBackend
from sparse_kv.attention.batch import Mode
from sparse_kv.cache.kv_cache import RowReader
from sparse_kv.cache.sequence import Sequence
from sparse_kv.hf.cache import SparseCache
from sparse_kv.hf.session import Session


class _ForcedSession(Session):
    """A session that can take each token of a call as a decode step, and measure those steps."""

    stepwise = False
    masses: list[torch.Tensor] | None = None

    def _mode(self, tokens: int) -> Mode:
        """Unless each token is a step, a call is a prompt, and attends as one does in the engine."""
        assert self.backend is not None
        return (
            Mode.DECODE if self.stepwise or tokens == 1 else self.backend.short_mode(self.sequences[0].length, tokens)
        )

    def _on_mass(self) -> Callable[[int, torch.Tensor], None] | None:
        masses = self.masses
        return None if masses is None else lambda _, mass: masses.append(mass)


class ForcedCache(SparseCache):
    """A SparseCache of one unpadded sequence, which gives measurements its backend and its sequence."""

    _session_type = _ForcedSession
    _session: _ForcedSession

    def open(self, like: torch.Tensor) -> tuple[AttentionBackend, Sequence]:
        """Returns the backend and the sequence, made for the config's heads and this tensor's device."""
        session, shape = self._session, self._session.spec.shape
        session.conclude()
        backend = session.open(1, (shape.kv_heads, shape.q_heads, shape.head_dim), like.is_cuda)
        return backend, session.sequences[0]

    def force_steps(self, measure: bool = False, *, on: bool = True) -> list[torch.Tensor]:
        """Makes each token of later calls a decode step. With `measure`, the list gets their kept attention."""
        masses: list[torch.Tensor] = []
        self._session.stepwise, self._session.masses = (
            on,
            masses if measure and self._session.options.sparse else None,
        )
        return masses

    def followed_by(self, tokens: int) -> AbstractContextManager[None]:
        """Says that the calls inside are chunks of a prompt that has so many more tokens."""
        return self._session.followed_by(tokens)

    def take_from(self, source: "ForcedCache", like: torch.Tensor) -> None:
        """Appends the tokens that `source` has beyond this cache's."""
        their_backend, theirs = source.open(like)
        self._session.spec = source._session.spec
        (backend, ours), reader = self.open(like), RowReader(their_backend.cache, theirs)
        for layer in range(backend.cache.shape.layers):
            past = ours.length
            for keys, values in reader.pieces(layer, past, theirs.length, like):
                backend.write(layer, ours, past, keys, values)
                past += len(keys)
        if backend.options.needs_importance:
            ours.last_queries = dict(theirs.last_queries)
        ours.advance(theirs.length - ours.length, theirs.recurrent)
        backend.cache.params, ours.importance_stale = dict(their_backend.cache.params), True
        self._session.inputs.long_rope = source._session.inputs.long_rope
