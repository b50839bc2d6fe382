"""The public names."""

from sparse_kv.adapters.config import Config
from sparse_kv.adapters.context import Context, get_context, reset_context, set_context
from sparse_kv.adapters.eviction import EvictionPolicy
from sparse_kv.adapters.short_conv import (
    ShortConvAttentionBackend,
    ShortConvAttentionMetadata,
    ShortConvAttentionMetadataBuilder,
)
from sparse_kv.cpu_infer import CPUInfer, CPUInferKVCache
from sparse_kv.dynamic_attention import DynamicScaledDotProductAttention
from sparse_kv.engine.sampling import SamplingParams
from sparse_kv.hf.cache import SparseCache
from sparse_kv.hf.prepare import prepare
from sparse_kv.llm import LLM, load
from sparse_kv.policies.base import FullAttentionPolicy, PolicyContext, SparsePolicy
from sparse_kv.policies.factory import SparsePolicyType, create_sparse_policy
from sparse_kv.policies.hybrid import HybridPolicy
from sparse_kv.policies.metadata import BlockMetadataManager
from sparse_kv.policies.minference import MInferencePolicy
from sparse_kv.policies.quest import QuestConfig, QuestPolicy
from sparse_kv.policies.window import StreamingLLMConfig, StreamingLLMPolicy, VerticalSlashConfig, VerticalSlashPolicy
from sparse_kv.policies.xattention import XAttentionPolicy

__all__ = [
    "LLM",
    "BlockMetadataManager",
    "CPUInfer",
    "CPUInferKVCache",
    "Config",
    "Context",
    "DynamicScaledDotProductAttention",
    "EvictionPolicy",
    "FullAttentionPolicy",
    "HybridPolicy",
    "MInferencePolicy",
    "PolicyContext",
    "QuestConfig",
    "QuestPolicy",
    "SamplingParams",
    "ShortConvAttentionBackend",
    "ShortConvAttentionMetadata",
    "ShortConvAttentionMetadataBuilder",
    "SparseCache",
    "SparsePolicy",
    "SparsePolicyType",
    "StreamingLLMConfig",
    "StreamingLLMPolicy",
    "VerticalSlashConfig",
    "VerticalSlashPolicy",
    "XAttentionPolicy",
    "create_sparse_policy",
    "get_context",
    "load",
    "prepare",
    "reset_context",
    "set_context",
]
