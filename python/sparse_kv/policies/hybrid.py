"""One policy for prefill, and another for decoding."""

import functools
from collections.abc import Callable
from typing import Any

from sparse_kv.policies.base import PolicyContext, SparsePolicy, built_in, checked_policy


def _to_each_half(hook: Callable[..., None]) -> Callable[..., None]:
    """Makes a method that passes one of SparsePolicy's hooks on to both policies."""

    @functools.wraps(hook)
    def method(self: "HybridPolicy", *args: Any, **kwargs: Any) -> None:
        if hook.__name__.endswith("_offload") and self._overrides("on_block_offloaded"):
            return hook(self, *args, **kwargs)  # which calls the subclass's method
        for half in self._halves():
            getattr(half, hook.__name__)(*args, **kwargs)

    return method


@built_in
class HybridPolicy(SparsePolicy):
    """Uses one policy for prefill and one for decoding. Hooks go to both. None leaves a phase to the cache."""

    def __init__(self, prefill_policy: SparsePolicy | None, decode_policy: SparsePolicy | None) -> None:
        self.prefill_policy = None if prefill_policy is None else checked_policy("prefill_policy", prefill_policy)
        self.decode_policy = None if decode_policy is None else checked_policy("decode_policy", decode_policy)

    def select_blocks(self, available_blocks: list[int], ctx: PolicyContext) -> list[int]:
        half = self.prefill_policy if ctx.is_prefill else self.decode_policy
        return list(available_blocks) if half is None else half.select_blocks(available_blocks, ctx)

    initialize = _to_each_half(SparsePolicy.initialize)
    on_block_offloaded = _to_each_half(SparsePolicy.on_block_offloaded)
    on_prefill_offload = _to_each_half(SparsePolicy.on_prefill_offload)
    on_decode_offload = _to_each_half(SparsePolicy.on_decode_offload)
    reset = _to_each_half(SparsePolicy.reset)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(prefill_policy={self.prefill_policy!r}, decode_policy={self.decode_policy!r})"

    def _halves(self) -> list[SparsePolicy]:
        """Returns the distinct policies, so that one object in both places gets each hook once."""
        return list({id(half): half for half in (self.prefill_policy, self.decode_policy) if half is not None}.values())

    def _for_phase(self, is_prefill: bool) -> SparsePolicy | None:
        decider = super()._for_phase(is_prefill)
        if decider is not self or self._overrides("select_blocks"):
            return decider
        half = self.prefill_policy if is_prefill else self.decode_policy
        return None if half is None else half._for_phase(is_prefill)

    def _parts(self) -> list[SparsePolicy]:
        return [self, *(part for half in self._halves() for part in half._parts())]

    def _listens(self) -> bool:
        return super()._listens() or self._overrides("select_blocks") or any(x._listens() for x in self._halves())
