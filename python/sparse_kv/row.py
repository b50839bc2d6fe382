"""One sequence, with all that Python keeps for it."""

import copy
from dataclasses import dataclass, field, fields

import torch

from sparse_kv.core.native import cpu
from sparse_kv.gpu.held import Held
from sparse_kv.gpu.resident import Resident
from sparse_kv.policies.runner import Heard


@dataclass
class Row:
    """One sequence, and what its prompt left for selection, per layer."""

    sequence: cpu.Sequence
    last_queries: dict[int, tuple[int, torch.Tensor]] = field(default_factory=dict)  # where they end, and themselves
    preselected: dict[int, tuple[int, list[int]]] = field(default_factory=dict)  # chosen among how many, and which
    residents: dict[torch.device, Resident] = field(default_factory=dict)
    heard: dict[int, Heard] = field(default_factory=dict)  # by the policy
    pairs: tuple[float, float] = (0, 0)  # of a query and a key that it may see, in prefill: left out, and all
    waiting: dict[int, Held] = field(default_factory=dict)  # loaded from a file, for each layer's first call on a GPU

    def clone(self) -> "Row":
        copied = {name: copy.copy(value) for name, value in vars(self).items() if name != "sequence"}
        copied["residents"] = {where: resident.clone() for where, resident in self.residents.items()}
        return Row(self.sequence.clone(), **copied)

    def swap(self, other: "Row") -> None:
        """Exchanges contents, so that a graph captured over this row serves the other's tokens. Settle first."""
        self.sequence.swap(other.sequence)
        for name in (each.name for each in fields(self) if each.name != "sequence"):
            vars(self)[name], vars(other)[name] = vars(other)[name], vars(self)[name]

    def truncate(self, length: int) -> None:
        """Rewinds all layers. Settle first."""
        self.sequence.truncate(length)
        self.last_queries = {
            layer: (min(end, length), q[: len(q) - max(0, end - length)])
            for layer, (end, q) in self.last_queries.items()
            if end - len(q) < length
        }
        self.waiting = {layer: held.truncate(length) for layer, held in self.waiting.items()}
        for resident in self.residents.values():
            resident.truncate(length)
