"""The record that `use_attn_sparsity` keeps."""

import json
import os

import torch

DEFAULT_PATH = "./attn_sparsity.json"


def append(path: str | os.PathLike[str], token: int, layer: int, mass: torch.Tensor) -> None:
    """One JSON line per query head of [batch, q_heads], row after row."""
    with open(path, "a", encoding="utf-8") as file:
        for row in mass.tolist():
            for head, share in enumerate(row):
                line = {"token_idx": token, "layer_idx": layer, "head_idx": head, "sparsity": share}
                file.write(json.dumps(line) + "\n")
