"""LFM2's convolution layers over a packed batch. Its own module knows only one sequence a row."""

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from sparse_kv.engine.orders import Chunk
from sparse_kv.ops.convolution import ShortConvAttentionBackend, ShortConvAttentionMetadata, causal_convolution

# A state cannot be rewound, so it is saved this often, and prefixes are shared in multiples of this.
SNAPSHOT_TOKENS = 256


class ConvStates:
    """Every convolution layer's state for each running sequence, and snapshots on the host. Slot 0 is for padding."""

    def __init__(self, model: Any) -> None:
        layers = [
            layer for layer in model.modules() if type(getattr(layer, "conv", None)).__name__.endswith("ShortConv")
        ]
        for index, layer in enumerate(layers):
            layer.conv = _ShortConv(layer.conv, self, index)
        self.count = len(layers)
        channels, _, width = layers[0].conv.conv.weight.shape if layers else (0, 1, 1)
        self.states = torch.zeros(self.count, 1, width - 1, channels, dtype=model.dtype, device=model.device)
        self._builder = ShortConvAttentionBackend.get_builder_cls()(None, [], None, model.device)
        self._slots: dict[int, int] = {}  # by request
        self._snapshots: dict[int, dict[int, torch.Tensor]] = {}  # by request and length
        self._chunks: Sequence[Chunk] = ()
        self._before = self.states
        self.batch = self._describe([1], [0], torch.zeros(1, dtype=torch.int64, device=model.device))

    def make_room(self, sequences: int) -> None:
        self.states = self.states.new_zeros(self.count, sequences + 1, *self.states.shape[2:])

    def open(self, request: int, source: int | None, length: int) -> None:
        taken = set(self._slots.values())
        slot = self._slots.setdefault(request, next(slot for slot in itertools.count(1) if slot not in taken))
        self._snapshots[request] = {} if source is None else self._snapshots_up_to(source, length)
        self.states[:, slot] = self._snapshots[request][length].to(self.states.device) if length else 0

    def keep(self, request: int, length: int) -> None:
        self._slots.pop(request, None)
        if length:
            self._snapshots[request] = self._snapshots_up_to(request, length)
        else:
            self._snapshots.pop(request, None)

    def slots(self, chunks: Sequence[Chunk]) -> list[int]:
        return [self._slots.get(chunk.request_id, 0) for chunk in chunks]

    def begin(self, chunks: Sequence[Chunk], slots: torch.Tensor) -> None:
        """`slots` is on the model's device."""
        self.batch = self._describe([len(chunk.token_ids) for chunk in chunks], [chunk.past for chunk in chunks], slots)
        self._chunks, self._before = chunks, self.states[:, slots]

    def snapshot_within(self, layer: int, x: torch.Tensor) -> None:
        """Saves a layer's state at the multiples that chunks pass over. Call it before the convolution."""
        begin = 0
        for chunk in self._chunks:
            if lengths := range(
                chunk.past - chunk.past % SNAPSHOT_TOKENS + SNAPSHOT_TOKENS, chunk.end, SNAPSHOT_TOKENS
            ):
                state = self.states[layer, self._slots[chunk.request_id]]
                inputs = torch.cat([state, x[begin : begin + len(chunk.token_ids)]])
                found = torch.stack([inputs[length - chunk.past :][: len(state)] for length in lengths]).cpu()
                for length, rows in zip(lengths, found, strict=True):
                    if layer == 0:
                        self._snapshots[chunk.request_id][length] = rows.new_empty(self.count, *rows.shape)
                    self._snapshots[chunk.request_id][length][layer] = rows
            begin += len(chunk.token_ids)

    def finish(self) -> None:
        for chunk in self._chunks:
            if chunk.end % SNAPSHOT_TOKENS == 0:
                state = self.states[:, self._slots[chunk.request_id]]
                self._snapshots[chunk.request_id][chunk.end] = state.to("cpu", copy=True)
        self._chunks = ()

    def undo(self) -> None:
        if self._chunks:
            self.states[:, self.batch.state_indices_tensor] = self._before
        self._chunks = ()

    def _snapshots_up_to(self, request: int, length: int) -> dict[int, torch.Tensor]:
        return {at: state for at, state in self._snapshots[request].items() if at <= length}

    def _describe(self, counts: list[int], pasts: list[int], slots: torch.Tensor) -> ShortConvAttentionMetadata:
        batch = SimpleNamespace(
            num_reqs=len(counts),
            num_actual_tokens=sum(counts),
            query_start_loc=torch.tensor([0, *itertools.accumulate(counts)], device="cpu"),
            num_computed_tokens_cpu=torch.tensor(pasts, device="cpu"),
            block_table_tensor=slots[:, None],
        )
        return self._builder.build(0, batch)


class _ShortConv(torch.nn.Module):
    def __init__(self, original: Any, states: ConvStates, index: int) -> None:
        super().__init__()
        self.in_proj, self.conv, self.out_proj = original.in_proj, original.conv, original.out_proj
        self._states, self._index = states, index

    def forward(self, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        gate_in, gate_out, x = self.in_proj(hidden_states[0]).chunk(3, -1)
        x, states = gate_in * x, self._states
        states.snapshot_within(self._index, x)
        mixed = causal_convolution(x, self.conv.weight[:, 0], self.conv.bias, states.states[self._index], states.batch)
        return self.out_proj(gate_out * mixed)[None]
