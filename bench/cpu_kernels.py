"""Decode attention on the CPU, per layer, beside this machine's read bandwidth and torch's attention."""

import argparse
from pathlib import Path

import torch

import harness
import workloads
from harness import K
from sparse_kv import CPUInfer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    pool, report = CPUInfer(args.threads), harness.Report(args.output, "cpu_kernels")
    torch.set_num_threads(pool.thread_num)
    roofline = workloads.read_bandwidth(pool).bandwidth
    report.add(kernel="read", gb_per_s=roofline / 1e9)

    def add(timing: workloads.Timing, **peers: workloads.Timing) -> workloads.Timing:
        ratios = {name: peer.seconds / timing.seconds for name, peer in peers.items()}
        report.add(kernel=timing.name, ms=1e3 * timing.seconds, of_roofline=timing.bandwidth / roofline, **ratios)
        return timing

    peer = add(workloads.torch_dense(32 * K))
    for kv_type in workloads.BITS:
        add(workloads.dense(pool, kv_type, 32 * K), times_torch=peer)
    crowded = workloads.dense(CPUInfer(64), "FP16", 32 * K)
    crowded.name += ", CPUInfer(64)"
    add(crowded, times_torch=peer)
    dense = add(workloads.dense(pool, "FP16", 128 * K))
    add(workloads.quest_step(pool, 128 * K), times_dense=dense)
    for timing in workloads.sparse_steps(pool, 128 * K):
        add(timing, times_dense=dense)
    add(workloads.gathered(pool, 128 * K))


if __name__ == "__main__":
    main()
