"""SparsePolicy, the class that users extend, and the context that a policy is given."""

from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeVar

import torch

from sparse_kv.core.options import UNLIMITED

HOOKS = ("on_block_offloaded", "on_prefill_offload", "on_decode_offload")

Policy = TypeVar("Policy", bound=type)
_built_in_methods: set[FunctionType] = set()


def built_in(policy: Policy) -> Policy:
    """Marks a class's methods as built in. Only a policy that has not overridden them can run natively."""
    _built_in_methods.update(method for method in vars(policy).values() if isinstance(method, FunctionType))
    return policy


@dataclass
class PolicyContext:
    """What a policy is told of one layer of one sequence, at a prefill chunk or a decode step."""

    query_chunk_idx: int
    num_query_chunks: int
    layer_id: int
    query: torch.Tensor | None  # [tokens, heads, head_dim], after rotary embedding
    is_prefill: bool
    block_size: int = 1024
    total_kv_len: int = 0  # the queries' own tokens included
    scale: float | None = None  # of the scores; None for head_dim ** -0.5


@built_in
class SparsePolicy:
    """Decides which blocks are attended. docs/policies.md has an example.

    A policy is offered the full blocks before the first query. The tokens after those are always attended.
    """

    supports_prefill = True
    supports_decode = True

    def select_blocks(self, available_blocks: list[int], ctx: PolicyContext) -> list[int]:
        """Returns the ids of the blocks to attend. `available_blocks` is in the order of the sequence."""
        raise NotImplementedError(f"{type(self).__name__} needs a select_blocks method")

    def initialize(
        self,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        num_cpu_blocks: int,
        dtype: torch.dtype,
        device: torch.device | None = None,
    ) -> None:
        """Prepares for use. Called again when ids outgrow `num_cpu_blocks`; every block is then announced anew."""

    def on_block_offloaded(
        self, cpu_block_id: int, layer_id: int, k_cache: torch.Tensor, num_valid_tokens: int
    ) -> None:
        """Receives a full block's keys, [block_size, kv_heads, head_dim]. An id can return with other keys."""

    def on_prefill_offload(
        self, cpu_block_id: int, layer_id: int, k_cache: torch.Tensor, num_valid_tokens: int
    ) -> None:
        self.on_block_offloaded(cpu_block_id, layer_id, k_cache, num_valid_tokens)

    def on_decode_offload(self, cpu_block_id: int, layer_id: int, k_cache: torch.Tensor, num_valid_tokens: int) -> None:
        self.on_block_offloaded(cpu_block_id, layer_id, k_cache, num_valid_tokens)

    def reset(self) -> None:
        """Forgets every block. Called when the cache is emptied."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _for_phase(self, is_prefill: bool) -> "SparsePolicy | None":
        """Returns the policy that decides a phase, or None to leave the phase to the cache's own settings."""
        return self if (self.supports_prefill if is_prefill else self.supports_decode) else FullAttentionPolicy()

    def _prefills(self) -> bool:
        """Whether a prefill can differ from a dense one."""
        half = self._for_phase(is_prefill=True)
        return half is not None and (not isinstance(half, FullAttentionPolicy) or half._overrides("select_blocks"))

    def _parts(self) -> list["SparsePolicy"]:
        return [self]

    def _native(self, block_size: int) -> dict[str, Any] | None:
        """Returns the CacheOptions fields under which a native selector chooses as `select_blocks` does, or None."""
        return None

    def _listens(self) -> bool:
        """Whether announcing blocks has an effect. Announcing costs a read of each block, and a call from Python."""
        return self._overrides(*HOOKS)

    def _overrides(self, *methods: str) -> bool:
        """Whether any of these methods is a user's."""
        return any(getattr(getattr(self, name), "__func__", None) not in _built_in_methods for name in methods)


@built_in
class FullAttentionPolicy(SparsePolicy):
    """Attends everything."""

    def select_blocks(self, available_blocks: list[int], ctx: PolicyContext) -> list[int]:
        return list(available_blocks)

    def _native(self, block_size: int) -> dict[str, Any]:
        return {"topk": UNLIMITED}


def checked_policy(name: str, policy: Any) -> SparsePolicy:
    if not isinstance(policy, SparsePolicy):
        raise TypeError(f"{name} is {policy!r}, and needs an instance of a SparsePolicy")
    return policy


def checked_config(config: Any, kind: type) -> Any:
    if config is not None and not isinstance(config, kind):
        raise TypeError(f"config is {config!r}, and needs a {kind.__name__}")
    return kind() if config is None else config
