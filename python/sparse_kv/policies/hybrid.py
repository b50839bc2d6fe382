"""One policy for prefill, and another for decoding."""

import torch

from sparse_kv.policies.base import PolicyContext, SparsePolicy, built_in, checked_policy


@built_in
class HybridPolicy(SparsePolicy):
    """Uses one policy for prefill and one for decoding. Hooks go to both. None leaves a phase to the cache."""

    def __init__(self, prefill_policy: SparsePolicy | None, decode_policy: SparsePolicy | None) -> None:
        self.prefill_policy = None if prefill_policy is None else checked_policy("prefill_policy", prefill_policy)
        self.decode_policy = None if decode_policy is None else checked_policy("decode_policy", decode_policy)

    def select_blocks(self, available_blocks: list[int], ctx: PolicyContext) -> list[int]:
        half = self.prefill_policy if ctx.is_prefill else self.decode_policy
        return list(available_blocks) if half is None else half.select_blocks(available_blocks, ctx)

    def initialize(
        self,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        num_cpu_blocks: int,
        dtype: torch.dtype,
        device: torch.device | None = None,
    ) -> None:
        for half in self._halves():
            half.initialize(num_layers, num_kv_heads, head_dim, num_cpu_blocks, dtype, device)

    def on_block_offloaded(
        self, cpu_block_id: int, layer_id: int, k_cache: torch.Tensor, num_valid_tokens: int
    ) -> None:
        for half in self._halves():
            half.on_block_offloaded(cpu_block_id, layer_id, k_cache, num_valid_tokens)

    def on_prefill_offload(
        self, cpu_block_id: int, layer_id: int, k_cache: torch.Tensor, num_valid_tokens: int
    ) -> None:
        if self._overrides("on_block_offloaded"):
            return self.on_block_offloaded(cpu_block_id, layer_id, k_cache, num_valid_tokens)
        for half in self._halves():
            half.on_prefill_offload(cpu_block_id, layer_id, k_cache, num_valid_tokens)

    def on_decode_offload(self, cpu_block_id: int, layer_id: int, k_cache: torch.Tensor, num_valid_tokens: int) -> None:
        if self._overrides("on_block_offloaded"):
            return self.on_block_offloaded(cpu_block_id, layer_id, k_cache, num_valid_tokens)
        for half in self._halves():
            half.on_decode_offload(cpu_block_id, layer_id, k_cache, num_valid_tokens)

    def reset(self) -> None:
        for half in self._halves():
            half.reset()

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
