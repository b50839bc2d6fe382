"""The classes for code written for nano-vllm and vLLM. The engine imports none of them."""
