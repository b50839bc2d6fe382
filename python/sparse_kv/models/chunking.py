"""Running a model's feed-forward blocks over a long step a chunk at a time. Their activations are the largest."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from sparse_kv.models.patch import Pass
from sparse_kv.models.spec import ModelSpec

FEED_FORWARD = ("mlp", "shared_mlp", "feed_forward", "block_sparse_moe")


class ChunkedFeedForward(Pass):
    """Has the feed-forward blocks take so many `tokens` at a time. It lasts for one step."""

    def __init__(self, model: Any, spec: ModelSpec, tokens: int) -> None:
        super().__init__(model, spec)
        self._tokens = tokens
        self._parts = [part for layer in getattr(model.get_decoder(), "layers", ()) for part in layer.named_children()]

    def applies(self) -> bool:
        """Returns whether those blocks have all of the layers' matrices that are outside attention and recurrence."""
        others = [x for name, x in self._parts if name not in FEED_FORWARD and not hasattr(x, "layer_idx")]
        return bool(self._parts) and all(weight.dim() < 2 for x in others for weight in x.parameters())

    def apply(self) -> None:
        for name, module in self._parts:
            if name in FEED_FORWARD:
                self._set_forward(module, functools.partial(_by_chunk, module.forward, self._tokens))


@contextlib.contextmanager
def chunked(model: Any, spec: ModelSpec, tokens: int) -> Iterator[None]:
    """Applies the pass inside a `with` block, unless `tokens` is 0."""
    with contextlib.ExitStack() as stack:
        if tokens:
            stack.callback((own := ChunkedFeedForward(model, spec, tokens)).undo)
            own.apply()
        yield


def _by_chunk(forward: Callable[..., Any], tokens: int, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """A block may also return its router's scores, which only training reads."""
    parts = [forward(some, *args, **kwargs) for some in hidden.split(tokens, -2)]
    if isinstance(parts[0], tuple):
        return torch.cat([part[0] for part in parts], -2), *parts[-1][1:]
    return torch.cat(parts, -2)
