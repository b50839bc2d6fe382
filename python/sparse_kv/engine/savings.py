"""What the engine gives up when one sequence of the full length would not fit the GPU otherwise."""

import dataclasses
import logging
from typing import Any

import torch

from sparse_kv.core.options import CacheOptions
from sparse_kv.engine.capacity import spare_gpu_bytes
from sparse_kv.engine.config import Config
from sparse_kv.models.packing import head_saving, shrink_head
from sparse_kv.models.probe import Probe

logger = logging.getLogger("sparse_kv")


def economize(model: Any, config: Config, probe: Probe, options: CacheOptions, device: torch.device) -> CacheOptions:
    """Returns the options to run with. Speed goes first, and then an int4 model's head, if that is enough."""
    if device.type != "cuda" or spare_gpu_bytes(config, probe, options, device, model.dtype) >= 0:
        return options
    options = dataclasses.replace(options, lean=True)
    logger.info("GPU memory is short, so fewer rows are kept there, which is slower.")
    missing = -spare_gpu_bytes(config, probe, options, device, model.dtype)
    if config.quantization == "int4" and 0 < missing <= head_saving(model):
        shrink_head(model)
        logger.warning("GPU memory is short, so the output head is in 4 bits too. A lower --context keeps it in 8.")
    return options
