"""CUDA streams: their state, and driving a pool from one with host callbacks."""

import contextlib
from collections.abc import Iterator

import torch

from sparse_kv.core import native
from sparse_kv.core.native import cpu


@contextlib.contextmanager
def scope(device: torch.device) -> Iterator[None]:
    """Selects a device, in inference mode. Our buffers outlive calls, and must be writable in any later mode."""
    with torch.cuda.device(device), torch.inference_mode():
        yield


def capturing(device: torch.device) -> bool:
    """Whether the device's current stream is being captured in a CUDA graph."""
    return device.type == "cuda" and native.cuda().capture_id(torch.cuda.current_stream(device).cuda_stream) != 0


def refuse_capture(device: torch.device, what: str) -> None:
    if capturing(device):
        raise RuntimeError(f"{what} cannot be captured in a CUDA graph; run it before the capture")


def submit(pool: cpu.Pool, stream: int, task: cpu.Task) -> None:
    """Submits the task when the stream gets here."""
    group = cpu.TaskGroup()
    group.add(task)
    native.cuda().launch_host(stream, pool.host_call(group))


def wait(pool: cpu.Pool, stream: int) -> None:
    """Holds the stream until the pool is idle. A callback cannot raise, so this raises for earlier ones."""
    native.cuda().launch_host(stream, pool.host_call(None))
    pool.check()
