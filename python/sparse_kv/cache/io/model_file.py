"""A saved cache that names the model which made it. SparseCache and the engine write and read the same file."""

import math
from collections import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from sparse_kv.cache.io import sequences as sequence_io
from sparse_kv.cache.io import tensor_file
from sparse_kv.cache.io.identity import ModelIdentity
from sparse_kv.cache.io.layer import ascending, integers
from sparse_kv.cache.io.sequences import SavedSequences
from sparse_kv.cache.io.tensor_file import Reader, Source
from sparse_kv.cache.kv_cache import KVCache
from sparse_kv.cache.sequence import Checkpoint, RecurrentState, Sequence
from sparse_kv.core import checks
from sparse_kv.ops.prefill import AttentionParams

STATE_PREFIX = "state."


@dataclass
class CacheInfo:
    """What a file says besides its sequences."""

    arguments: Mapping[str, Any] = field(default_factory=dict)  # of SparseCache, as far as they decide results
    steps: int = 0  # decode steps since the last prompt
    long_rope: bool = False  # the keys were rotated with LongRoPE's long table
    token_ids: torch.Tensor | None = None  # [sequences, tokens]: the first ones
    notes: Mapping[str, Any] = field(default_factory=dict)  # for the commands
    position_offsets: list[int] = field(default_factory=list)  # of each sequence's rotary positions, after an image


def save(
    path: str,
    cache: KVCache,
    sequences: abc.Sequence[Sequence],
    identity: ModelIdentity,
    info: CacheInfo,
    block_size: int | None = None,
    *,
    checkpoints: bool = False,
) -> None:
    """Writes sequences of one position, or one with its earlier recurrent states. Synchronize the backend first."""
    if any(sequence.stored_length() < sequence.length for sequence in sequences):
        raise RuntimeError("a decode step has failed; truncate the cache to before it, and save again")
    facts, tensors = sequence_io.contents(cache, sequences, block_size=block_size)
    tensors |= {f"{b}.padding": integers(sequence.padding) for b, sequence in enumerate(sequences)}
    for name in sequences[0].recurrent:
        tensors[STATE_PREFIX + name] = Source.of(torch.cat([sequence.recurrent[name].cpu() for sequence in sequences]))
    if info.token_ids is not None:
        tensors["token_ids"] = Source.of(info.token_ids.long())
    params = (cache.params[layer] for layer in range(cache.shape.layers))
    session: dict[str, Any] = {
        "arguments": {name: x.item() if hasattr(x, "item") else x for name, x in info.arguments.items()},
        "policy": None if cache.options.policy is None else repr(cache.options.policy),
        "tokens": sequences[0].position,
        "steps": info.steps,
        "judged": not any(sequence.importance_stale for sequence in sequences),
        "long_rope": info.long_rope,
        "scorings": [{"scale": float(x.scale), "softcap": float(x.softcap), "sliding": int(x.sliding)} for x in params],
    }
    facts |= {"settings": identity.settings, "weights": identity.weights, "session": session, "notes": dict(info.notes)}
    if info.position_offsets:
        session["position_offsets"] = info.position_offsets
    if identity.quantization is not None:
        facts["quantization"] = identity.quantization
    earlier = [at for at, kept in sequences[0].checkpoints.items() if kept.recurrent and at < sequences[0].position]
    if checkpoints and earlier:
        session["checkpoints"] = sorted(earlier)
        tensors |= checkpoint_tensors(sequences[0], earlier)
    tensor_file.write(path, facts, tensors)


def checkpoint_tensors(sequence: Sequence, lengths: abc.Sequence[int]) -> dict[str, Source]:
    states = ((length, sequence.checkpoints[length].recurrent) for length in lengths)
    return {f"{length}.{STATE_PREFIX}{name}": Source.of(x) for length, state in states for name, x in state.items()}


class ModelFile:
    """An open file of this kind, whose header has been checked."""

    def __init__(self, reader: Reader) -> None:
        if "session" not in reader.facts:
            raise reader.refusal("was not saved by a SparseCache, so nothing in it identifies the model's weights")
        self.reader = reader
        with reader.parsing():
            facts, self.storage = reader.facts["session"], {**reader.facts["storage"]}
            self.count = checks.integer("sequences", reader.facts["sequences"], 1, len(reader.names()))
            self.position = checks.integer("tokens", facts["tokens"], 1)
            self.policy, self._judged = facts["policy"], checks.flag("judged", facts["judged"])
            self.params = [_params(**each) for each in facts["scorings"]]
            self.checkpoints = [
                checks.integer("checkpoints", x, 1, self.position) for x in facts.get("checkpoints", ())
            ]
            steps, long_rope = checks.integer("steps", facts["steps"]), checks.flag("long_rope", facts["long_rope"])
            self.info = CacheInfo({**facts["arguments"]}, steps, long_rope, None, {**reader.facts.get("notes", {})})
            offsets = facts.get("position_offsets", ())
            self.info.position_offsets = [checks.integer("position_offsets", x, -self.position) for x in offsets]
            if offsets and len(offsets) != self.count:
                raise ValueError(f"it has {len(offsets)} position_offsets for {self.count} sequences")
        ids = self.info.token_ids = reader.whole("token_ids") if "token_ids" in reader.names() else None
        if ids is not None and not (
            ids.dtype == torch.int64 and ids.dim() == 2 and len(ids) == self.count and ids.shape[1] <= self.position
        ):
            raise reader.damage(
                f"its token_ids are {list(ids.shape)}, for {self.count} sequences of {self.position} tokens"
            )

    def load(
        self,
        saved: SavedSequences,
        sequences: abc.Sequence[Sequence],
        recurrent_layers: abc.Sequence[int],
        device: torch.device,
    ) -> None:
        """Fills empty sequences from `saved`, with their padding and their recurrent state."""
        reader, position = self.reader, self.position
        paddings = [reader.integers(f"{b}.padding", position) for b in range(self.count)]
        for b, (padding, layers) in enumerate(zip(paddings, saved.blocks.layers, strict=True)):
            if not ascending(padding, 0, position) or layers[0].saved_length + len(padding) != position:
                raise reader.damage(f"the tokens and the padding of sequence {b} do not add up to {position}")
            if len(layers) != len(self.params):
                raise reader.damage(f"it has {len(self.params)} scorings for {len(layers)} layers")
        state = read_state(reader, STATE_PREFIX, self.count, recurrent_layers)
        saved.fill(sequences)
        for b, sequence in enumerate(sequences):
            sequence.padding, sequence.importance_stale = paddings[b], not self._judged
            sequence.recurrent = {name: x[b : b + 1].to(device) for name, x in state.items()}

    def load_checkpoints(
        self, sequence: Sequence, lengths: abc.Sequence[int], recurrent_layers: abc.Sequence[int]
    ) -> None:
        """Gives a loaded sequence its earlier recurrent states. One that was cut short takes that of its length."""
        for length in lengths:
            state = read_state(self.reader, f"{length}.{STATE_PREFIX}", 1, recurrent_layers)
            sequence.checkpoints[length] = Checkpoint(state)
            if length == sequence.length:
                sequence.recurrent = state


def read_state(reader: Reader, prefix: str, count: int, layers: abc.Sequence[int]) -> RecurrentState:
    """Reads the recurrent state of `count` sequences, which must cover these layers of the model."""
    state = {name.removeprefix(prefix): reader.whole(name) for name in reader.names() if name.startswith(prefix)}
    if not all(len(x) == count and x.dtype in checks.FLOATS for x in state.values()):
        raise reader.damage(f"its recurrent state is not floats for {count} sequences")
    if {name.partition(".")[0] for name in state} != set(map(str, layers)):
        raise reader.damage("its recurrent state does not match this model's layers that are not attention")
    return state


def _params(scale: float, softcap: float, sliding: int) -> AttentionParams:
    if not (math.isfinite(scale) and 0 <= softcap < math.inf):
        raise ValueError(f"a layer has the scale {scale} and the soft cap {softcap}")
    return AttentionParams(scale, softcap, checks.integer("sliding", sliding))
