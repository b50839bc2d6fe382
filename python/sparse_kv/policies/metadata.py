"""Quest's bounds on each block's keys, for policies that run in Python."""

from collections.abc import Sequence

import torch

from sparse_kv.core import checks


class BlockMetadataManager:
    """Keeps each block's smallest and largest key value per channel. A block that was never updated has zeros."""

    def __init__(
        self,
        num_blocks: int,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
    ) -> None:
        self.num_blocks = checks.integer("num_blocks", num_blocks, 1)
        self.num_layers = checks.integer("num_layers", num_layers, 1)
        self.num_kv_heads = checks.integer("num_kv_heads", num_kv_heads, 1)
        self.head_dim = checks.integer("head_dim", head_dim, 1)
        if dtype not in checks.FLOATS:
            raise TypeError(f"dtype is {dtype!r}, and needs {' or '.join(map(str, checks.FLOATS))}")
        self.dtype, self.device = dtype, checks.device("device", "cpu" if device is None else device)
        with torch.inference_mode(False):
            size = (num_blocks, num_layers, num_kv_heads, head_dim)
            self.key_min, self.key_max = (torch.zeros(size, dtype=dtype, device=self.device) for _ in range(2))

    @torch.no_grad()
    def update_metadata(self, block_id: int, layer_id: int, k_cache: torch.Tensor, num_valid_tokens: int) -> None:
        """Sets a block's bounds from the valid tokens of `k_cache`, [block_size, kv_heads, head_dim], if any."""
        place = checks.integer("block_id", block_id, 0, self.num_blocks - 1), self._layer(layer_id)
        checks.tensor("k_cache", k_cache, (None, self.num_kv_heads, self.head_dim), device=None)
        if valid := checks.integer("num_valid_tokens", num_valid_tokens, 0, len(k_cache)):
            self.key_min[place], self.key_max[place] = k_cache[:valid].aminmax(dim=0)

    def get_block_metadata(self, block_ids: Sequence[int], layer_id: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the minima and the maxima, each [blocks, kv_heads, head_dim]."""
        ids = [checks.integer("block_ids", block, 0, self.num_blocks - 1) for block in block_ids]
        place = torch.tensor(ids, dtype=torch.int64, device=self.device), self._layer(layer_id)
        return self.key_min[place], self.key_max[place]

    def reset(self) -> None:
        self.key_min.zero_()
        self.key_max.zero_()

    def _layer(self, layer_id: int) -> int:
        return checks.integer("layer_id", layer_id, 0, self.num_layers - 1)
