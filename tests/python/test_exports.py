"""The package's public names."""

import types

import sparse_kv

CACHES = "CPUInfer CPUInferKVCache DynamicScaledDotProductAttention SparseCache prepare"
POLICIES = """
    PolicyContext SparsePolicy FullAttentionPolicy VerticalSlashPolicy VerticalSlashConfig StreamingLLMPolicy
    StreamingLLMConfig QuestPolicy QuestConfig BlockMetadataManager HybridPolicy SparsePolicyType create_sparse_policy
    MInferencePolicy XAttentionPolicy
"""
ENGINE = """
    load LLM Config SamplingParams EvictionPolicy Context get_context set_context reset_context
    ShortConvAttentionBackend ShortConvAttentionMetadata ShortConvAttentionMetadataBuilder
"""


def test_only_the_documented_names_are_exported():
    found = {name for name, value in vars(sparse_kv).items() if not isinstance(value, types.ModuleType)}
    assert (
        {name for name in found if name[0] != "_"}
        == set(sparse_kv.__all__)
        == {*f"{CACHES} {POLICIES} {ENGINE}".split()}
    )
