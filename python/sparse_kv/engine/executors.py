"""Executors: where the workers run. Under tensor parallelism each is a process with a share of the heads."""

import contextlib
import datetime
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist

from sparse_kv.engine.commands import Command, ScheduledChunk
from sparse_kv.engine.cores import Cores, take_share
from sparse_kv.engine.model import Model
from sparse_kv.engine.sampler import Sample
from sparse_kv.engine.worker import Worker, WorkerInfo

# How long a rank waits for one that is alive but does not answer.
TIMEOUT = datetime.timedelta(minutes=30)
# Ranks on one machine have no reason to listen on any other interface.
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
READY = b"!"

MakeWorker = Callable[[Model, torch.device, int], Worker]  # from the model, its device and the ranks on this machine


def start(model: Model, make: MakeWorker) -> "UniProcExecutor":
    if model.options.tensor_parallel_size == 1:
        return UniProcExecutor(model, make)
    if MultiprocExecutor.live:
        raise RuntimeError("another LLM with tensor parallelism is running in this process; call its exit first")
    launched = dist.is_initialized() or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ)
    return ExternalLauncherExecutor(model, make) if launched else MultiprocExecutor(model, make)


def device_of(model: Model, local_rank: int = 0) -> torch.device:
    device, ranks = model.device, model.options.tensor_parallel_size
    if device.type == "cpu":
        return device
    if device.index not in (0, local_rank):
        raise ValueError(f"device is '{device}', and ranks take the GPUs in order; set CUDA_VISIBLE_DEVICES instead")
    if local_rank >= (count := torch.cuda.device_count()):
        raise ValueError(f"tensor_parallel_size is {ranks}, and torch finds {count} GPUs; lower it, or use the CPU")
    return torch.device("cuda", local_rank)


def join(model: Model, make: MakeWorker, local_rank: int, local_ranks: int, **group: Any) -> Worker:
    """Takes this rank's share of the cores, its place in the group, and its share of the model."""
    device = device_of(model, local_rank)
    take_share(local_rank, local_ranks)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT, **group)
    return make(model, device, local_ranks)


class UniProcExecutor:
    """One worker, in this process."""

    survives_failure = True  # a step that has failed can be run again

    def __init__(self, model: Model, make: MakeWorker) -> None:
        self.worker = make(model, model.device, 1)
        self.worker.start(model)

    @property
    def info(self) -> WorkerInfo:
        return self.worker.info

    def check_alive(self) -> None:
        """Raises if the workers have stopped, which one in this process cannot do."""

    def apply(self, command: Command) -> Any:
        """Has every worker carry out a command, and returns the answer of this one."""
        return self.worker.apply(command)

    def execute(self, chunks: Sequence[ScheduledChunk]) -> dict[int, list[Sample]]:
        return self.worker.execute(chunks)

    def close(self) -> None:
        if worker := vars(self).pop("worker", None):
            worker.close()


class ExternalLauncherExecutor(UniProcExecutor):
    """Under torchrun, every rank runs the user's script and a scheduler of its own. All take rank 0's tokens."""

    survives_failure = False

    def __init__(self, model: Model, make: MakeWorker) -> None:
        world = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
        if world != model.options.tensor_parallel_size:
            raise ValueError(
                f"tensor_parallel_size is {model.options.tensor_parallel_size}, and {world} ranks were launched"
            )
        self._cores = Cores()
        self.worker = join(
            model, make, int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", world))
        )

    def execute(self, chunks: Sequence[ScheduledChunk]) -> dict[int, list[Sample]]:
        device = self.worker.device
        digest = zlib.crc32(repr([(chunk.token_ids, chunk.past, len(chunk.sampling)) for chunk in chunks]).encode())
        extremes = torch.tensor([digest, -digest], device=device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        if extremes.sum():
            raise RuntimeError("the ranks were given different requests, and every one needs to make the same calls")
        samples = [self.worker.execute(chunks)]
        dist.broadcast_object_list(samples, 0, device=device)
        return samples[0]

    def close(self) -> None:
        super().close()
        self._cores.restore()


class MultiprocExecutor(UniProcExecutor):
    """This process is rank 0. It starts the others, and sends them each call through a pipe."""

    live = survives_failure = False

    def __init__(self, model: Model, make: MakeWorker) -> None:
        size = model.options.tensor_parallel_size
        device_of(model, size - 1)
        settings = _pickled(model, make)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._cores, self._folder = Cores(), tempfile.mkdtemp(prefix="sparse_kv_")
        self._meeting = Path(self._folder, "meeting")
        self._closing, self._lost = False, ""
        MultiprocExecutor.live = True
        with self._fatal(), _environment(LOOPBACK | {"LOCAL_RANK": "0"}):
            self._meeting.mkdir()
            address = f"file://{self._meeting}/group"
            for answer in [self._spawn(rank, address, settings) for rank in range(1, size)]:
                with answer:
                    if answer.read(1) != READY:
                        raise RuntimeError("a rank could not start")
            for process in self._processes:
                threading.Thread(target=self._watch, args=(process,), daemon=True).start()
            self.worker = join(model, make, 0, size, init_method=address, rank=0, world_size=size)

    def check_alive(self) -> None:
        if self._closing:
            raise RuntimeError(f"the ranks have stopped{self._lost}; make a new LLM")

    def apply(self, command: Command) -> Any:
        with self._fatal():
            self._send("apply", command)
            return self.worker.apply(command)

    def execute(self, chunks: Sequence[ScheduledChunk]) -> dict[int, list[Sample]]:
        with self._fatal():
            self._send("execute", chunks)
            return self.worker.execute(chunks)

    def close(self) -> None:
        if self._closing:
            return
        self._closing = True
        for process in self._processes:
            process.kill()  # a rank holds nothing that needs saving, and may be waiting for us
            process.wait()
            with contextlib.suppress(OSError):
                _pipe(process).close()
        if dist.is_initialized():
            dist.destroy_process_group()
        else:  # a group that failed to form has used up the name that the next ranks will look for
            dist.distributed_c10d._world.group_count = 0
        shutil.rmtree(self._folder, ignore_errors=True)
        self._cores.restore()
        MultiprocExecutor.live = False
        super().close()

    def _spawn(self, rank: int, address: str, settings: bytes) -> IO[bytes]:
        """Starts a rank in a new interpreter. multiprocessing would run the user's script again."""
        ours, theirs = os.pipe()
        command = [sys.executable, "-m", "sparse_kv.engine.worker_main", str(rank), address, str(theirs)]
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        environment = os.environ | {"LOCAL_RANK": str(rank), "PYTHONPATH": paths, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        try:
            self._processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, pass_fds=[theirs]))
        finally:
            os.close(theirs)
        _pipe(self._processes[-1]).write(settings)
        _pipe(self._processes[-1]).flush()
        return os.fdopen(ours, "rb")

    def _send(self, *call: Any) -> None:
        message = pickle.dumps(call)
        for process in self._processes:
            _pipe(process).write(message)
            _pipe(process).flush()

    def _watch(self, process: "subprocess.Popen[bytes]") -> None:
        """Ends the waits for a rank that has died: the first meeting's, and NCCL's. gloo notices by itself."""
        process.wait()
        if self._closing:
            return
        with contextlib.suppress(OSError):  # torch waits for a missing file, but gives up on a path that cannot exist
            self._meeting.rename(self._meeting.with_name("lost"))
            self._meeting.touch()
        if dist.is_initialized() and dist.get_backend() == "nccl":
            dist.distributed_c10d._abort_process_group()

    @contextlib.contextmanager
    def _fatal(self) -> Iterator[None]:
        """Ends all ranks after any failure, since they may then stand at different layers."""
        self.check_alive()
        try:
            yield
        except BaseException as error:
            for rank, process in enumerate(self._processes, 1):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._lost += f", rank {rank} with status {process.wait(0.5)}"
            self.close()
            if self._lost and isinstance(error, RuntimeError | BrokenPipeError):
                raise RuntimeError(f"the ranks have stopped{self._lost}; make a new LLM") from error
            raise


def _pipe(process: "subprocess.Popen[bytes]") -> Any:
    return process.stdin


def _pickled(model: Model, make: MakeWorker) -> bytes:
    needs = "every rank needs to import it: define its class at the top of a module other than the main script"
    if any(getattr(x, "__module__", "") == "__main__" for x in (model.options.policy, *getattr(make, "args", ()))):
        raise ValueError(f"policy or offload_policy is defined in __main__, and {needs}")
    try:
        return pickle.dumps((model, make))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(f"policy cannot be pickled ({error}), and {needs}") from error


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    """Sets the environment variables that the user has not."""
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
