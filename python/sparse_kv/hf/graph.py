"""A whole decode step as one CUDA graph, the CPU's attention included."""

from typing import TYPE_CHECKING, Any

import torch

from sparse_kv.core import checks
from sparse_kv.hf.forward import last_logits

if TYPE_CHECKING:
    from sparse_kv.hf.cache import SparseCache
    from sparse_kv.hf.session import Session


class DecodeStep:
    """What `SparseCache.capture` returns. It stays valid as the cache grows, rewinds and reads more prompts."""

    def __init__(self, model: Any, cache: "SparseCache") -> None:
        self._model, self._cache = model, cache
        self._graph: torch.cuda.CUDAGraph | None = None
        self._ids = self._positions = self._logits = torch.empty(0)
        self._next_positions: list[int] = []
        self._captured: object = None  # the attention and the states whose buffers the graph holds

    @torch.inference_mode()
    def __call__(self, input_ids: torch.Tensor) -> torch.Tensor:
        session = self._cache._session
        if not session.seen or session.attention is None:
            raise RuntimeError("the cache is empty; run the prompt through the model before decoding")
        lengths = session.lengths()
        checks.tensor("input_ids", input_ids, (len(lengths), 1), (torch.int64, torch.int32), None)
        device = self._model.device if self._graph is None else self._ids.device  # the first is slow to find
        if device.type != "cuda" or not session.replayable:
            positions = torch.tensor(lengths, device=device)[:, None]
            return last_logits(self._model, self._cache, input_ids.to(device), position_ids=positions)
        session.before_replay()
        if self._graph is None or self._captured != (session.attention, session.states.addresses()):
            self._graph = self._capture(session, input_ids.to(device))
        self._ids.copy_(input_ids, non_blocking=True)
        if lengths != self._next_positions:
            self._positions.copy_(torch.tensor(lengths)[:, None])
        self._next_positions = []
        session.replay(self._graph)
        self._next_positions = session.lengths()
        return self._logits.clone()

    def _capture(self, session: "Session", ids: torch.Tensor) -> torch.cuda.CUDAGraph:
        seen = session.seen
        self._graph = None
        self._ids = ids.to(torch.int64, copy=True)
        self._positions = torch.tensor(session.lengths(), device=ids.device)[:, None]
        self._next_positions = session.lengths()
        graph = torch.cuda.CUDAGraph()
        try:
            # One eager step first, since libraries set themselves up on first use, which a capture forbids.
            last_logits(self._model, self._cache, self._ids, position_ids=self._positions)
            session.truncate(seen)
            with torch.cuda.device(ids.device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._logits = last_logits(self._model, self._cache, self._ids, position_ids=self._positions)
                self._positions += 1
        finally:
            session.truncate(seen)
        self._captured = (session.attention, session.states.addresses())
        return graph
