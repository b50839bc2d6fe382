"""What a SparseCache holds: the sequences, and the bookkeeping between transformers' positions and theirs.

transformers counts padding in its lengths. We store no padding, and remember where it was.
"""

import copy
import os
from bisect import bisect_left
from collections.abc import Sequence

import torch

from sparse_kv.attention import Attention
from sparse_kv.core import checks, sparsity_log
from sparse_kv.core.options import Options, Shape
from sparse_kv.core.pool import new_pool
from sparse_kv.core.store import Store
from sparse_kv.gpu import streams
from sparse_kv.hf.support import Traits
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
    ) -> None:
        self.shape, self.traits, self.options = shape, traits, options
        self._threads, self._device, self._sparsity_path = threads, device, sparsity_path
        self.attention: Attention | None = None  # made for the first tensors, whose heads may be one rank's share
        self.seen = 0  # advances when the last layer has finished
        self.pads: list[list[int]] = []  # per row, ascending
        self.masses: list[torch.Tensor] | None = None  # if a list, it collects each decode step's kept attention
        self.stepwise = False  # each token of a call is a decode step of its own, as when teacher-forcing
        self._scorings: dict[int, Scoring] = {}
        self._real: torch.Tensor | None = None  # which of the current call's tokens are not padding, if any are
        self._gaps = False  # the current mask has padding between tokens
        self._next_layer = 0
        self._steps = 0
        self._judged = True
        self._long_rope = False

    def lengths(self, seen: int | None = None) -> list[int]:
        """Each row's real tokens among the first `seen`."""
        seen = self.seen if seen is None else seen
        return [seen - bisect_left(pads, seen) for pads in self.pads]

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
        self._scorings[layer] = scoring
        if self._gaps and 0 < scoring.sliding < self.seen + q.shape[1]:
            raise ValueError("attention_mask has padding between tokens, and a sliding window needs it at the ends")
        if k.dtype != q.dtype or v.dtype != q.dtype:  # as under autocast
            k, v = k.to(q.dtype), v.to(q.dtype)
        decoding = (q.shape[1] == 1 or self.stepwise) and self._real is None and self.seen > 0
        out = (self._decode if decoding else self._prefill)(self.attention, layer, q, k, v, scoring)
        if self._next_layer == self.shape.layers:
            self._finish(q.shape[1], decoding)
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
            self.attention, self.pads = self.attention.select([]), [[] for _ in range(len(q))]
            self.attention.add_rows(len(q))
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
        checks.tensor("the model's queries", q, (None,) * 4, device=self._device)
        checks.device("the model's device", q.device)
        attention = self.open(q, k)
        shape = attention.store.shape
        checks.tensor("the model's queries", q, (None, None, shape.q_heads, shape.head_dim), device=None)
        checks.tensor("the model's values", v, (None, None, shape.kv_heads, shape.head_dim), device=None)
        self._real, self._gaps = None, False
        if streams.capturing(q.device):
            return
        if positions is not None:
            self._check_positions(positions, real)
        if real is not None:
            self._read_mask(real, q.shape[1])
        if self._real is None:
            self._check_room(q.shape[1])
        self._check_steps(attention)

    def _check_positions(self, positions: torch.Tensor, real: torch.Tensor | None) -> None:
        """Positions may jump ahead, as they do past padding, but must not go back over stored tokens."""
        positions = positions.reshape(-1, positions.shape[-1])[-len(self.pads) :].cpu().expand(len(self.pads), -1)
        counted = (
            positions if real is None else positions.where(real[:, -positions.shape[1] :].cpu(), checks.MAX_TOKENS)
        )
        for first, length in zip(counted.amin(1).tolist(), self.lengths(), strict=True):
            if first < length:
                raise ValueError(
                    f"position_ids start at {first}, and the cache already holds {length} tokens. The input must "
                    "continue them: truncate the cache first, or leave out prefill_chunk_size, which transformers "
                    "5.17 applies from the first token"
                )
        self._check_rope(int(positions.max()) + 1)

    def _check_rope(self, reach: int) -> None:
        """Keys rotated with one of LongRoPE's tables mean nothing to queries rotated with the other."""
        switch = self.traits.rope_switch
        long_rope = switch is not None and reach > switch
        if self.seen and long_rope != self._long_rope:
            raise ValueError(
                f"this model's LongRoPE changes its table after {switch} positions, and the cached keys used the other "
                f"one. Start a new cache whose first call has more than {switch} tokens, or stay below that"
            )
        self._long_rope = long_rope

    def _read_mask(self, real: torch.Tensor, tokens: int) -> None:
        checks.tensor("attention_mask", real, (len(self.pads), self.seen + tokens), (torch.bool,), None)
        if real[:, : self.seen].sum(1).tolist() != self.lengths():
            raise ValueError("attention_mask differs, for tokens that are already cached, from the one they came with")
        new = real[:, self.seen :].cpu()
        self._real = None if new.all() else new
        self._gaps = bool((real[:, 1:] & ~real[:, :-1] & (real.cumsum(1)[:, :-1] > 0)).any())

    def _prefill(
        self, attention: Attention, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        if self._real is None:
            rows = [
                attention.prefill(layer, b, past, q[b], k[b], v[b], scoring) for b, past in enumerate(self.lengths())
            ]
            return rows[0][None] if len(rows) == 1 else torch.stack(rows)
        out = q.new_zeros(q.shape)
        for b, past in enumerate(self.lengths()):
            kept = self._real[b].nonzero()[:, 0].to(q.device)
            if len(kept):
                out[b, kept] = attention.prefill(layer, b, past, q[b, kept], k[b, kept], v[b, kept], scoring)
        return out

    def _decode(
        self, attention: Attention, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        self.judge()
        measured = self._sparsity_path is not None or self.masses is not None
        steps = []
        for i in range(q.shape[1]):
            mass = torch.empty(len(q), q.shape[2], dtype=torch.float32, device="cpu") if measured else None
            steps.append(attention.decode(layer, -1, q[:, i], k[:, i], v[:, i], scoring, mass=mass).unsqueeze(1))
            if mass is not None and self._sparsity_path is not None:
                sparsity_log.append(self._sparsity_path, self._steps + i, layer, mass)
            if mass is not None and self.masses is not None:
                self.masses.append(mass)
        return steps[0] if len(steps) == 1 else torch.cat(steps, 1)

    def judge(self) -> None:
        """Nothing marks a prompt's last chunk, so importance is worked out when the first decode step comes."""
        if self._judged or self.attention is None:
            return
        for b, row in enumerate(self.attention.rows):
            for layer in sorted(row.last_queries):
                if not self._scorings[layer].sliding:
                    self.attention.judge(layer, b, self.attention.prompt_importance(layer, b, self._scorings[layer]))
                    row.sequence.clear_importance(layer)
        self._judged = True

    def _finish(self, tokens: int, decoding: bool) -> None:
        if self._real is not None:
            for pads, real in zip(self.pads, self._real, strict=True):
                pads += ((~real).nonzero()[:, 0] + self.seen).tolist()
        self.seen += tokens
        self._next_layer = 0
        self._steps = self._steps + tokens if decoding else 0
        self._judged &= decoding

    @property
    def replayable(self) -> bool:
        """Whether a decode step can run without the host thread."""
        measured = self._sparsity_path is not None or self.masses is not None
        return not (self.traits.rope_reads_positions or measured) and (
            self.attention is None or self.attention.capturable
        )

    def before_replay(self) -> None:
        """What a decode step does on the host, apart from the model's own code."""
        if self._next_layer:
            self.truncate(self.seen)
        self._check_room(1)
        self.judge()
        if self.attention is not None:
            self._check_steps(self.attention)
            self.attention.expect_step()
        self._real = None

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
            self.truncate(self.seen - max(want - got for want, got in zip(self.lengths(), stored, strict=True)))
            raise

    def truncate(self, seen: int) -> None:
        if self.attention is not None:
            self.attention.truncate(self.lengths(seen))
        self.pads = [pads[: bisect_left(pads, seen)] for pads in self.pads]
        self.seen, self._next_layer = seen, 0

    def take_from(self, source: "Session", like: torch.Tensor) -> None:
        """Appends the tokens that one unpadded row of `source` has beyond ours, without running the model."""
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
        self._scorings, self._long_rope, self._real = dict(source._scorings), source._long_rope, None
        self._finish(source.seen - self.seen, decoding=False)

    def select(self, rows: Sequence[int]) -> "Session":
        """A copy with these rows, which shares their blocks."""
        other = copy.copy(self)
        other.attention = self.attention.select(rows) if self.attention else None
        other.pads = [list(self.pads[b]) for b in rows]
        other._scorings = dict(self._scorings)
        return other
