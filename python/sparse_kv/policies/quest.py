"""Quest (arXiv 2406.10774): blocks ranked by an upper bound on their scores."""

from dataclasses import dataclass
from typing import Any

import torch

from sparse_kv.core import checks
from sparse_kv.policies.base import PolicyContext, SparsePolicy, built_in, checked_config
from sparse_kv.policies.metadata import BlockMetadataManager
from sparse_kv.policies.window import BlockCounts, window_options

QUERIES_AT_ONCE = 256


@dataclass
class QuestConfig(BlockCounts):
    """QuestPolicy's settings. The included sink and recent blocks count toward `topk_blocks`."""

    topk_blocks: int = 8
    threshold_blocks: int = 4
    include_sink_blocks: int = 0
    include_recent_blocks: int = 0


@built_in
class QuestPolicy(SparsePolicy):
    """Decodes from the blocks with the best bounds. In a cache, the native QUEST anchors do the same ranking."""

    supports_prefill = False

    def __init__(self, config: QuestConfig | None = None, metadata_manager: BlockMetadataManager | None = None) -> None:
        if metadata_manager is not None and not isinstance(metadata_manager, BlockMetadataManager):
            raise TypeError(f"metadata_manager is {metadata_manager!r}, and needs a BlockMetadataManager")
        self.config: QuestConfig = checked_config(config, QuestConfig)
        self._manager, self._given = metadata_manager, metadata_manager is not None
        self._sizes: tuple[Any, ...] | None = None

    @property
    def metadata_manager(self) -> BlockMetadataManager:
        """The manager that was given, or one of `initialize`'s sizes, made when first needed."""
        if self._manager is None:
            if self._sizes is None:
                raise RuntimeError("QuestPolicy has no bounds yet; give it a metadata_manager, or call initialize")
            self._manager = BlockMetadataManager(*self._sizes)
        return self._manager

    def initialize(
        self,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        num_cpu_blocks: int,
        dtype: torch.dtype,
        device: torch.device | None = None,
    ) -> None:
        if not self._given:
            self._manager, self._sizes = None, (num_cpu_blocks, num_layers, num_kv_heads, head_dim, dtype, device)

    def on_block_offloaded(
        self, cpu_block_id: int, layer_id: int, k_cache: torch.Tensor, num_valid_tokens: int
    ) -> None:
        self.metadata_manager.update_metadata(cpu_block_id, layer_id, k_cache, num_valid_tokens)

    def reset(self) -> None:
        if self._manager is not None:
            self._manager.reset()

    def select_blocks(self, available_blocks: list[int], ctx: PolicyContext) -> list[int]:
        blocks, config = list(available_blocks), self.config
        begin, end = config.include_sink_blocks, len(blocks) - config.include_recent_blocks
        if ctx.query is None or len(blocks) <= config.threshold_blocks or end - begin <= self._top:
            return blocks
        merits = self._merits(blocks[begin:end], ctx.query, ctx)
        best = merits.argsort(stable=True)[len(merits) - self._top :].sort().values  # ties go to the later block
        return blocks[:begin] + [blocks[begin + i] for i in best.tolist()] + blocks[end:]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.config})"

    @property
    def _top(self) -> int:
        return max(0, self.config.topk_blocks - self.config.include_sink_blocks - self.config.include_recent_blocks)

    def _merits(self, blocks: list[int], query: torch.Tensor, ctx: PolicyContext) -> torch.Tensor:
        """Scores each block by its best head. Heads differ in scale, so bounds become log-probabilities first."""
        lowest, highest = (x.float() for x in self.metadata_manager.get_block_metadata(blocks, ctx.layer_id))
        _, kv_heads, dim = lowest.shape
        checks.tensor("ctx.query", query, (None, None, dim), device=None)
        if query.shape[1] % kv_heads or not query.numel():
            raise ValueError(f"ctx.query has shape {list(query.shape)}, and needs a multiple of {kv_heads} heads")
        bounds, merits = torch.cat([highest, lowest], -1), []
        for q in (query.to(lowest) * (ctx.scale or dim**-0.5)).unflatten(1, (kv_heads, -1)).split(QUERIES_AT_ONCE):
            signed = torch.cat([q.clamp(min=0), q.clamp(max=0)], -1)
            merits.append(torch.einsum("thgd,bhd->thgb", signed, bounds).log_softmax(-1).amax((0, 1, 2)))
        return torch.stack(merits).amax(0)

    def _native(self, block_size: int) -> dict[str, Any] | None:
        if self._listens():
            return None
        config = self.config
        window = window_options(
            block_size, config.include_sink_blocks, config.include_recent_blocks, config.threshold_blocks
        )
        return window | {"anchor_type": "QUEST", "block_selection_mode": "SHARED", "topk": self._top}

    def _listens(self) -> bool:
        return self._given or self.supports_prefill or self._overrides("select_blocks") or super()._listens()
