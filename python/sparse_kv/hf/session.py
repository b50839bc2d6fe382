"""What a SparseCache holds: the sequences, and the bookkeeping between transformers' positions and theirs.

transformers counts padding in its lengths. We store no padding, and remember where it was.
Layers are numbered among the attention layers alone, which are all that the store holds.
"""

import copy
import dataclasses
import os
from bisect import bisect_left
from collections.abc import Sequence

import torch

from sparse_kv.attention import Attention
from sparse_kv.core import checks, memory, sparsity_log
from sparse_kv.core.options import Options, Shape
from sparse_kv.core.pool import new_pool
from sparse_kv.core.store import Store
from sparse_kv.gpu import streams
from sparse_kv.hf.inputs import Inputs
from sparse_kv.hf.saved_origin import Origin
from sparse_kv.hf.states import States
from sparse_kv.hf.support import LAYER_TYPES, STATE_TYPES, Traits
from sparse_kv.ops.prefill import Scoring


class Session:
    def __init__(
        self,
        shape: Shape,
        traits: Traits,
        options: Options,
        threads: int | None,
        device: torch.device | None,
        sparsity_path: str | os.PathLike[str] | None,
        origin: Origin,
    ) -> None:
        self.model_layers = shape.layers
        self.attention_layers = traits.layers(LAYER_TYPES) or list(range(shape.layers))  # the model's numbers for ours
        self.shape = dataclasses.replace(shape, layers=len(self.attention_layers))
        self.traits, self.options, self.origin = traits, options, origin
        self._threads, self.device, self._sparsity_path = threads, device, sparsity_path
        self.attention: Attention | None = None  # made for the first tensors, whose heads may be one rank's share
        self._seen = 0
        self.pads: list[list[int]] = []  # per row, ascending
        self.inputs = Inputs(traits.rope_switch)
        self.states = States({i: traits.kinds[i] for i in traits.layers(STATE_TYPES)}, traits.states_per_layer)
        self.scorings: dict[int, Scoring] = {}
        self._next_layer = 0
        self.steps = 0
        self.judged = True

    @property
    def seen(self) -> int:
        """Tokens, padding included. It advances when the last layer has finished."""
        if not self._next_layer and self.states.left_unwritten():
            self.truncate(self._seen - 1)
        return self._seen

    @seen.setter
    def seen(self, count: int) -> None:
        self._seen = count

    def lengths(self, seen: int | None = None) -> list[int]:
        """Each row's real tokens among the first `seen`."""
        seen = self.seen if seen is None else seen
        return [seen - bisect_left(pads, seen) for pads in self.pads]

    def expect(self, tokens: int) -> None:
        """Before a call's first layer, which in a hybrid model need not be attention."""
        if self.states.layers:
            self.recover()
            self.states.begin(self.seen, tokens)

    def recover(self) -> None:
        """Undoes the last call, if it stopped part way."""
        if self._next_layer or self.states.moved:
            self.truncate(self.seen)

    @memory.reported
    @torch.no_grad()
    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scoring: Scoring,
        real: torch.Tensor | None,
        positions: torch.Tensor | None,
    ) -> torch.Tensor:
        """Takes and returns [batch, tokens, heads, head_dim]."""
        if layer == 0:
            self._begin(q, k, v, real, positions)
        if layer != self._next_layer or self.attention is None:
            raise RuntimeError(f"layer {layer} ran when SparseCache expected layer {self._next_layer}")
        self._next_layer += 1
        self.scorings[layer] = scoring
        self.inputs.check_window(scoring.sliding)
        if k.dtype != q.dtype or v.dtype != q.dtype:  # as under autocast
            k, v = k.to(q.dtype), v.to(q.dtype)
        decoding = self._decodes(q.shape[1]) and self.inputs.real is None and self.seen > 0
        out = (self._decode if decoding else self._prefill)(self.attention, layer, q, k, v, scoring)
        if self._next_layer == self.shape.layers:
            tokens = q.shape[1]
            self.states.after_last(self.attention_layers[-1], tokens, lambda: self._finish(tokens, decoding))
        return out

    def open(self, q: torch.Tensor, k: torch.Tensor) -> Attention:
        """The attention for tensors like these, with a row for each of their sequences."""
        if self.attention is None:
            shape = Shape.checked(
                layers=self.shape.layers, kv_heads=k.shape[2], q_heads=q.shape[2], head_dim=q.shape[3]
            )
            workers = new_pool("threads_num", self._threads, beside_gpu=q.is_cuda)
            self.attention = Attention(Store(shape, self.options), workers)
        if len(q) != len(self.pads):
            if self.seen:
                raise ValueError(
                    f"the input has {len(q)} sequences, and the cache holds {len(self.pads)}; before using num_beams "
                    "or num_return_sequences on a filled cache, call its batch_repeat_interleave"
                )
            (attention := self.attention.select([])).add_rows(len(q))
            self.attention, self.pads = attention, [[] for _ in range(len(q))]
        return self.attention

    def _begin(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        real: torch.Tensor | None,
        positions: torch.Tensor | None,
    ) -> None:
        if self._next_layer:  # the last call stopped part way
            self.truncate(self.seen)
        checks.tensor("the model's queries", q, (None,) * 4, device=self.device)
        checks.device("the model's device", q.device)
        attention = self.open(q, k)
        shape = attention.store.shape
        checks.tensor("the model's queries", q, (None, None, shape.q_heads, shape.head_dim), device=None)
        checks.tensor("the model's values", v, (None, None, shape.kv_heads, shape.head_dim), device=None)
        self.inputs.clear()
        if streams.capturing(q.device):
            return
        if not self.seen:
            self.origin = self.origin.with_caller()
        self.inputs.read(real, positions, q.shape[1], self.seen, self.lengths())
        if self.inputs.real is None:
            self._check_room(q.shape[1])
        attention.store.require_room(len(q) * q.shape[1])
        self._check_steps(attention)

    def _decodes(self, tokens: int) -> bool:
        return tokens == 1

    def _prefill(
        self, attention: Attention, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        if self.inputs.real is None:
            rows = [
                attention.prefill(layer, b, past, q[b], k[b], v[b], scoring) for b, past in enumerate(self.lengths())
            ]
            return rows[0][None] if len(rows) == 1 else torch.stack(rows)
        out = q.new_zeros(q.shape)
        for b, past in enumerate(self.lengths()):
            kept = self.inputs.real[b].nonzero()[:, 0].to(q.device)
            if len(kept):
                out[b, kept] = attention.prefill(layer, b, past, q[b, kept], k[b, kept], v[b, kept], scoring)
        return out

    def _decode(
        self, attention: Attention, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        self.judge()
        logged = self._sparsity_path is not None
        mass = torch.empty(len(q), q.shape[2], dtype=torch.float32, device="cpu") if logged else None
        out = attention.decode(layer, -1, q[:, 0], k[:, 0], v[:, 0], scoring, mass=mass)
        if mass is not None and self._sparsity_path is not None:
            sparsity_log.append(self._sparsity_path, self.steps, layer, mass)
        return out.unsqueeze(1)

    def judge(self) -> None:
        """Nothing marks a prompt's last chunk, so importance is worked out when the first decode step comes."""
        if self.judged or self.attention is None:
            return
        for b, row in enumerate(self.attention.rows):
            for layer in sorted(row.last_queries):
                if not self.scorings[layer].sliding:
                    self.attention.judge(layer, b, self.attention.prompt_importance(layer, b, self.scorings[layer]))
                    row.sequence.clear_importance(layer)
        self.judged = True

    def _finish(self, tokens: int, decoding: bool) -> None:
        if self.inputs.real is not None:
            for pads, real in zip(self.pads, self.inputs.real, strict=True):
                pads += ((~real).nonzero()[:, 0] + self.seen).tolist()
        self.seen += tokens
        self._next_layer = 0
        self.steps = self.steps + tokens if decoding else 0
        self.judged &= decoding
        self.states.finish(self._seen, tokens)

    @property
    def replayable(self) -> bool:
        """Whether a decode step can run without the host thread."""
        if self.traits.rope_reads_positions or self._sparsity_path is not None or self.states.recording:
            return False
        return self.attention is None or self.attention.capturable

    def before_replay(self) -> None:
        """What a decode step does on the host, apart from the model's own code."""
        self.recover()
        self._check_room(1)
        self.judge()
        if self.attention is not None:
            self._check_steps(self.attention)
            self.attention.expect_step()
        self.states.begin(self.seen, 1)
        self.inputs.clear()

    def replay(self, graph: torch.cuda.CUDAGraph) -> None:
        self._next_layer = self.shape.layers  # if Ctrl-C comes before the step is counted, the next call rewinds it
        graph.replay()
        self._finish(1, decoding=True)

    def _check_room(self, tokens: int) -> None:
        self.options.check_length(max(self.lengths()) + tokens)

    def _check_steps(self, attention: Attention) -> None:
        """A GPU's step fails after its call has returned. The next call says so, and rewinds to before it."""
        try:
            attention.raise_failed_step()
        except Exception:
            stored = [min(map(row.sequence.length, range(self.shape.layers))) for row in attention.rows]
            sound = self.seen - max(want - got for want, got in zip(self.lengths(), stored, strict=True))
            self.truncate(
                max(at for at in self.states.places(self.seen) if at <= sound) if self.states.layers else sound
            )
            raise

    def truncate(self, seen: int) -> None:
        self.states.check(self.seen, seen)
        if self.attention is not None:
            self.attention.settle()  # which can raise, and must do so before anything has changed
        self.states.rewind(self.seen, seen, unfinished=bool(self._next_layer) or self.states.moved)
        self._cut(seen)

    def crop(self, count: int) -> None:
        """As `truncate`, but a hybrid model may have recorded its latest tokens, for assisted decoding."""
        self.recover()
        if self.states.crop(self.seen, count):
            self._cut(self.seen - count)
        elif count:
            self.truncate(self.seen - count)

    def _cut(self, seen: int) -> None:
        if self.attention is not None:
            self.attention.truncate(self.lengths(seen))
        self.pads = [pads[: bisect_left(pads, seen)] for pads in self.pads]
        self.seen, self._next_layer, self.origin = seen, 0, self.origin.truncate(seen)

    def select(self, rows: Sequence[int]) -> "Session":
        """A copy with these rows, which shares their blocks."""
        self.recover()
        other = copy.copy(self)
        other.inputs, other.states = copy.copy(self.inputs), self.states.select(rows, self.seen)
        other.attention = self.attention.select(rows) if self.attention else None
        other.pads = [list(self.pads[b]) for b in rows]
        other.origin = self.origin.select(rows)
        other.scorings = dict(self.scorings)
        return other
