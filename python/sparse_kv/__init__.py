"""Long-context decoding from a quantized KV cache in host RAM.

Importing the package registers ``attn_implementation="sparse_kv"`` with transformers. Only the names below are public.
"""

from sparse_kv.cpu_infer import CPUInfer, CPUInferKVCache
from sparse_kv.dynamic_attention import DynamicScaledDotProductAttention
from sparse_kv.hf.attention import register as _register
from sparse_kv.hf.cache import SparseCache

__all__ = ["CPUInfer", "CPUInferKVCache", "DynamicScaledDotProductAttention", "SparseCache"]

_register()
