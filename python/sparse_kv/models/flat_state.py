"""A recurrent state in one piece of memory. A large model's has a hundred tensors, and each step copies them all."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

ALIGNMENT = 256


class Part(NamedTuple):
    """Where one tensor lies among a state's bytes."""

    span: slice
    dtype: torch.dtype
    shape: torch.Size


class FlatState(Mapping[str, torch.Tensor]):
    """Tensors that are views of `data`, which is [..., bytes]. Its outer axes become theirs."""

    def __init__(self, data: torch.Tensor, parts: Mapping[str, Part]) -> None:
        self.data, self.parts = data, parts

    @classmethod
    def like(cls, state: Mapping[str, torch.Tensor], *outer: int) -> "FlatState":
        """Makes room for states like this one, which is on one device."""
        parts = parts_of(state)
        size = max(part.span.stop for part in parts.values())
        with torch.inference_mode(False):  # the next call may not be in it
            return cls(next(iter(state.values())).new_empty(*outer, size + -size % ALIGNMENT, dtype=torch.uint8), parts)

    def clone(self) -> "FlatState":
        return FlatState(self.data.clone(), self.parts)

    def __getitem__(self, name: str) -> torch.Tensor:
        span, dtype, shape = self.parts[name]
        return self.data[..., span].view(dtype).unflatten(-1, shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)


def parts_of(state: Mapping[str, torch.Tensor]) -> dict[str, Part]:
    """Lays tensors end to end."""
    parts, begin = {}, 0
    for name, x in state.items():
        parts[name] = Part(slice(begin, begin + x.nbytes), x.dtype, x.shape)
        begin += x.nbytes + -x.nbytes % ALIGNMENT
    return parts
