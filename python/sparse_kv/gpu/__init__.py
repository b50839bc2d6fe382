"""What a CUDA device adds: transfers, each sequence's GPU state, and the GPU's side of a decode step."""
