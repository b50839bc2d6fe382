"""vLLM's description of a batch for short convolutions, for code that was written against it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from sparse_kv.core import checks

INDICES = (torch.int32, torch.int64)


@dataclass
class ShortConvAttentionMetadata:
    """A packed batch, whose decodes come first. vLLM's Triton kernel fills the last four fields itself."""

    num_prefills: int
    num_prefill_tokens: int
    num_decodes: int
    num_decode_tokens: int
    query_start_loc: torch.Tensor
    has_initial_states: torch.Tensor | None  # per prefill
    state_indices_tensor: torch.Tensor
    nums_dict: dict[Any, Any] | None = None
    cu_seqlen: int | None = None
    batch_ptr: torch.Tensor | None = None
    token_chunk_offset_ptr: torch.Tensor | None = None


class ShortConvAttentionMetadataBuilder:
    """Makes that description from vLLM's common attention metadata."""

    reorder_batch_threshold: ClassVar[int] = 1

    def __init__(self, kv_cache_spec: Any, layer_names: Sequence[str], vllm_config: Any, device: Any) -> None:
        self.kv_cache_spec, self.layer_names = kv_cache_spec, layer_names
        self.vllm_config, self.device = vllm_config, device

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> ShortConvAttentionMetadata:
        """Splits a batch into decodes and prefills. Everything from the first request of several tokens on is a
        prefill.

        A state holds no shared prefix and there is only one way to build, so the other arguments change nothing.
        """
        batch = common_attn_metadata
        requests = checks.integer("num_reqs", batch.num_reqs)
        tokens = checks.integer("num_actual_tokens", batch.num_actual_tokens)
        starts = checks.tensor("query_start_loc", batch.query_start_loc, (requests + 1,), INDICES, None)
        table = checks.tensor("block_table_tensor", batch.block_table_tensor, (None, None), INDICES, None)
        if len(table) < requests or not table.shape[1]:
            raise ValueError(f"block_table_tensor has shape {list(table.shape)}, and needs a block for each request")
        edges = starts.tolist()
        if edges[0] or edges != sorted(edges) or edges[-1] > tokens:
            raise ValueError(f"query_start_loc is {edges}, and needs to rise from 0 to num_actual_tokens ({tokens})")
        longer = (i for i in range(requests) if edges[i + 1] - edges[i] > self.reorder_batch_threshold)
        decodes = next(longer, requests)
        begun = None
        if decodes < requests:
            computed = checks.tensor("num_computed_tokens_cpu", batch.num_computed_tokens_cpu, (None,), INDICES, None)
            if len(computed) < requests:
                raise ValueError(f"num_computed_tokens_cpu has {len(computed)} entries, and num_reqs is {requests}")
            begun = (computed[decodes:requests] > 0).to(starts.device)
        decode_tokens = edges[decodes] if decodes < requests else tokens
        return ShortConvAttentionMetadata(
            requests - decodes, tokens - decode_tokens, decodes, decode_tokens, starts, begun, table[:, 0]
        )


class ShortConvAttentionBackend:
    """Names the builder, as vLLM's backends do."""

    @staticmethod
    def get_builder_cls() -> type[ShortConvAttentionMetadataBuilder]:
        return ShortConvAttentionMetadataBuilder
