"""What the host and the GPU hold: the KV cache, and its sequences."""
