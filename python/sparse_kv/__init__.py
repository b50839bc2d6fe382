"""Long-context decoding from a quantized KV cache in host RAM.

Importing the package registers ``attn_implementation="sparse_kv"`` with transformers. Only the names below are public.
"""

from sparse_kv.cpu_infer import CPUInfer, CPUInferKVCache
from sparse_kv.dynamic_attention import DynamicScaledDotProductAttention
from sparse_kv.hf.attention import register as _register
from sparse_kv.hf.cache import SparseCache
from sparse_kv.policies.base import FullAttentionPolicy, PolicyContext, SparsePolicy
from sparse_kv.policies.factory import SparsePolicyType, create_sparse_policy
from sparse_kv.policies.hybrid import HybridPolicy
from sparse_kv.policies.metadata import BlockMetadataManager
from sparse_kv.policies.quest import QuestConfig, QuestPolicy
from sparse_kv.policies.window import StreamingLLMConfig, StreamingLLMPolicy, VerticalSlashConfig, VerticalSlashPolicy

__all__ = [
    "BlockMetadataManager",
    "CPUInfer",
    "CPUInferKVCache",
    "DynamicScaledDotProductAttention",
    "FullAttentionPolicy",
    "HybridPolicy",
    "PolicyContext",
    "QuestConfig",
    "QuestPolicy",
    "SparseCache",
    "SparsePolicy",
    "SparsePolicyType",
    "StreamingLLMConfig",
    "StreamingLLMPolicy",
    "VerticalSlashConfig",
    "VerticalSlashPolicy",
    "create_sparse_policy",
]

_register()
