"""The decode step that `SparseCache.capture` returns, and that a prepared model replays."""

from typing import Any

import torch

from sparse_kv.core import checks
from sparse_kv.hf import caller
from sparse_kv.hf.session import Session
from sparse_kv.models.forward import last_logits
from sparse_kv.models.graphs import GraphRunner
from sparse_kv.models.probe import follows_positions


class DecodeStep:
    """Decodes one token of each sequence. It stays valid as the cache grows, rewinds and reads more prompts."""

    def __init__(self, model: Any, cache: Any, session: Session, replays: bool | None = None) -> None:
        """`replays` says whether the model takes positions as given, which a graph needs. None finds that out."""
        self._model, self._cache, self._session, self._replays = model, cache, session, replays
        self._graphs: GraphRunner | None = None

    @torch.inference_mode()
    def __call__(self, input_ids: torch.Tensor) -> torch.Tensor:
        session = self._session
        session.conclude()
        if not session.position() or session.backend is None:
            raise RuntimeError("the cache is empty; run the prompt through the model before decoding")
        checks.tensor("input_ids", input_ids, (len(session.sequences), 1), (torch.int64, torch.int32), None)
        device = self._model.device if self._graphs is None else self._graphs.device
        if not (session.replayable(device) and self._follows_positions()):
            positions = torch.tensor(session.next_positions(), device=device)[:, None]
            return last_logits(self._model, self._cache, input_ids.to(device), position_ids=positions)
        if self._graphs is None:
            self._graphs = GraphRunner(self._model, session.spec, session.backend, device, packed=False)
        result = self._graphs.run(session.begin_decode(), input_ids[:, 0].long())
        session.finish(result.states)
        return result.logits.clone()

    def _follows_positions(self) -> bool:
        if self._replays is None:
            caller.restore_offsets(self._model, [])  # the trials have no image
            self._replays = follows_positions(self._model, self._session.spec)
            caller.restore_offsets(self._model, self._session.inputs.offsets)
        return self._replays
