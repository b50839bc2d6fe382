"""Whether the default selector finds a planted key at every depth of a very long synthetic context.

Keys have channels of very different spread, offsets of up to 300 in the slowest ones, and rotary embedding.
Each planted key scores just enough to draw most of one query head's dense attention.
"""

import argparse
import math
from pathlib import Path
from types import SimpleNamespace

import torch

import harness
from harness import K
from rig import Rig
from sparse_kv import SparseCache
from sparse_kv.attention.batch import Mode
from sparse_kv.bench.workloads import HEAD_DIM, KV_HEADS, Q_HEADS
from sparse_kv.ops.prefill import AttentionParams

DEPTHS = 32
HALF, GROUP = HEAD_DIM // 2, Q_HEADS // KV_HEADS
SLOWEST = [HALF - 2, HALF - 1, HEAD_DIM - 2, HEAD_DIM - 1]


def background(length: int) -> torch.Tensor:
    spread = (0.4 * torch.randn(KV_HEADS, HEAD_DIM)).exp()
    offset = 0.5 * torch.randn(KV_HEADS, HEAD_DIM)
    offset[:, SLOWEST] = torch.tensor([300.0, -40.0, 15.0, -120.0])
    angles = torch.arange(length).double()[:, None, None] * 1e6 ** (-torch.arange(HALF) / HALF)
    cos, sin = angles.cos().float(), angles.sin().float()
    a, b = (torch.randn(length, KV_HEADS, HEAD_DIM) * spread + offset).chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 1024], help="in units of 1,024")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    report, params = harness.Report(args.output, "planted_keys"), AttentionParams(HEAD_DIM**-0.5)
    devices = ["cpu", "cuda"][: 1 + torch.cuda.is_available()]
    config = SimpleNamespace(
        num_hidden_layers=1, num_attention_heads=Q_HEADS, num_key_value_heads=KV_HEADS, hidden_size=4096
    )
    torch.manual_seed(0)
    for length in (n * K for n in args.lengths):
        with torch.device(devices[-1]):
            k, queries = background(length), torch.randn(DEPTHS, Q_HEADS, HEAD_DIM)
        queries[..., SLOWEST] *= 0.01  # or the offsets alone would decide every score
        places = [int((i + 0.5) / DEPTHS * length) + 7 * i for i in range(DEPTHS)]
        for q, place in zip(queries[:, ::GROUP], places, strict=True):
            scores = torch.einsum("hd,khd->kh", q, k) * params.scale
            lift = scores.logsumexp(0) + math.log(2) - scores[place]
            k[place] += q * (lift / params.scale / q.square().sum(-1))[:, None]
        for device, kv_type in ((device, kv_type) for device in devices for kv_type in ("Q8_0", "Q4_0")):
            keys, found = k.to(device), []
            rig = Rig.of(SparseCache(config, kv_type=kv_type), keys)
            rig.write(0, 0, keys[:-1], keys[:-1])
            for q, place in zip(queries.to(device), places, strict=True):
                rig.attend(Mode.DECODE, length - 1, q[None], keys[-1:], keys[-1:])
                found.append(sum(position == place for _, position in harness.selected(rig)))
            heads = f"{sum(found)} of {DEPTHS * KV_HEADS}"
            report.add(
                tokens=length, device=device, kv_type=kv_type, found=heads, worst_depth=f"{min(found)} of {KV_HEADS}"
            )


if __name__ == "__main__":
    main()
