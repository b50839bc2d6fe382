"""What the products of the 27B's weights take for a step on a GPU, in each mix of GGUF types, beside bfloat16.

python bench/gguf_products.py

The first layers' matrices are multiplied in a CUDA graph, and stand for all layers. The output head is added.
"""

import argparse
import functools
from pathlib import Path

import torch
from torch.nn import functional

import harness
import random_gguf
from gpu_models import config_of
from sparse_kv.bench.workloads import median_seconds
from sparse_kv.ops.packed import from_ggml

LAYERS = 4  # which have every role and type, and are many times the L2 cache


def on_gpu(tensor: random_gguf.Tensor) -> torch.Tensor:
    return from_ggml(
        tensor.kind, torch.from_numpy(tensor.data()), tensor.shape[1], torch.bfloat16, torch.device("cuda")
    )


def milliseconds(weights: list[torch.Tensor], tokens: int, repeats: int) -> float:
    inputs, graph = [harness.random_rows(tokens, head_dim=x.shape[1]) for x in weights], torch.cuda.CUDAGraph()

    def multiply() -> None:
        for x, weight in zip(inputs * repeats, weights * repeats, strict=True):
            functional.linear(x, weight)

    multiply()
    with torch.cuda.graph(graph):
        multiply()
    return 1e3 * median_seconds(lambda: (graph.replay(), torch.cuda.synchronize()), 3) / repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 2048, 8192])
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    report, config = harness.Report(args.output, "gguf_products"), config_of("qwen3.5-27b")
    for mix in random_gguf.MIXES:
        tensors = (each for layer in range(LAYERS) for each in random_gguf.layer_tensors(config, mix, layer))
        packed = [on_gpu(each) for each in tensors if each.kind != "F32"]
        packed.append(on_gpu(random_gguf.matrix(mix, "output", config.vocab_size, config.hidden_size)))
        plain = [weight.clone() for weight in packed]
        for tokens in args.tokens:
            timed = functools.partial(milliseconds, repeats=8 if tokens <= 32 else 1)
            ours, peer = (
                timed(layers, tokens) * config.num_hidden_layers / LAYERS + timed([head], tokens if tokens <= 32 else 1)
                for *layers, head in (packed, plain)
            )
            report.add(mix=mix, tokens=tokens, ms=ours, bfloat16_ms=peer, times_bfloat16=ours / peer)


if __name__ == "__main__":
    main()
