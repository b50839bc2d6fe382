"""What the engine gives up when one sequence of the full length would not fit the GPU otherwise."""

import dataclasses
import logging
from typing import Any

import torch

from sparse_kv.core.options import CacheOptions
from sparse_kv.engine.capacity import spare_gpu_bytes
from sparse_kv.engine.config import Config
from sparse_kv.models.packing import head_saving, shrink_head
from sparse_kv.models.probe import ModelProfile

logger = logging.getLogger("sparse_kv")

# Tokens of a step. The first still fills a GPU.
SHORT_CHUNK, SHORTEST_CHUNK = 2048, 512


def economize(
    model: Any, config: Config, probe: ModelProfile, options: CacheOptions, device: torch.device
) -> CacheOptions:
    """Returns the options to run with, and may lower the config's chunk. Speed goes first, then an int4 head."""

    def missing() -> int:
        return -spare_gpu_bytes(config, probe, options, device, model.dtype)

    if device.type != "cuda" or missing() <= 0:
        return options
    config.max_num_batched_tokens = min(config.max_num_batched_tokens, SHORT_CHUNK)
    if missing() > 0:
        options = dataclasses.replace(options, low_memory=True)
    if missing() > 0:
        config.max_num_batched_tokens = min(config.max_num_batched_tokens, SHORTEST_CHUNK)
    logger.info("GPU memory is short, so steps are slower, and have at most %d tokens.", config.max_num_batched_tokens)
    if config.quantization == "int4" and 0 < missing() <= head_saving(model):
        shrink_head(model)
        logger.warning("GPU memory is short, so the output head is in 4 bits too. A lower --context keeps it in 8.")
    return options
