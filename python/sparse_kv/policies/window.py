"""Policies that attend the first and the latest blocks."""

from dataclasses import dataclass, fields
from typing import Any

from sparse_kv.core import checks
from sparse_kv.policies.base import PolicyContext, SparsePolicy, built_in, checked_config


@dataclass
class BlockCounts:
    """A config whose fields all count blocks."""

    def __post_init__(self) -> None:
        for field in fields(self):
            setattr(self, field.name, checks.integer(field.name, getattr(self, field.name)))


@dataclass
class VerticalSlashConfig(BlockCounts):
    """VerticalSlashPolicy's settings."""

    num_sink_blocks: int = 1
    local_window_blocks: int = 2
    threshold_blocks: int = 4


@dataclass
class StreamingLLMConfig(BlockCounts):
    """StreamingLLMPolicy's settings."""

    num_sink_blocks: int = 1
    num_recent_blocks: int = 3


def window_options(block_size: int, sink: int, recent: int, threshold: int) -> dict[str, Any]:
    return {
        "anchor_type": "FIXED",  # which keeps no summaries
        "topk": 0,
        "sink_blocks": sink,
        "local_windows_len": min(recent * block_size, checks.MAX_TOKENS),
        "threshold_blocks": threshold,
    }


@built_in
class VerticalSlashPolicy(SparsePolicy):
    """Attends the first and the latest blocks, and everything while there are at most `threshold_blocks`."""

    def __init__(self, config: VerticalSlashConfig | None = None) -> None:
        self.config = checked_config(config, VerticalSlashConfig)

    def select_blocks(self, available_blocks: list[int], ctx: PolicyContext) -> list[int]:
        (sink, recent, threshold), count = self._counts(), len(available_blocks)
        return [x for i, x in enumerate(available_blocks) if count <= threshold or not sink <= i < count - recent]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.config})"

    def _native(self, block_size: int) -> dict[str, Any]:
        return window_options(block_size, *self._counts())

    def _counts(self) -> tuple[int, int, int]:
        return self.config.num_sink_blocks, self.config.local_window_blocks, self.config.threshold_blocks


class StreamingLLMPolicy(VerticalSlashPolicy):
    """Attends the first and the latest blocks."""

    def __init__(self, config: StreamingLLMConfig | None = None) -> None:
        self.config = checked_config(config, StreamingLLMConfig)

    def _counts(self) -> tuple[int, int, int]:
        return self.config.num_sink_blocks, self.config.num_recent_blocks, 0
