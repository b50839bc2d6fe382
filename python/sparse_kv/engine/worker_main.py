"""A rank that rank 0 has started. It reads calls from its standard input, and ends when that does."""

import os
import pickle
import select
import signal
import sys
import threading

from sparse_kv.engine import executors


def main(rank: int, address: str, answer: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for rank 0 to handle
    threading.Thread(target=_end_with_input, daemon=True).start()
    calls = os.fdopen(sys.stdin.fileno(), "rb")
    model, make = pickle.load(calls)
    os.write(answer, executors.READY)
    size = model.options.tensor_parallel_size
    worker = executors.join(model, make, rank, size, init_method=address, rank=rank, world_size=size)
    while calls.peek(1):
        method, argument = pickle.load(calls)
        getattr(worker, method)(argument)


def _end_with_input() -> None:
    """Exits when the input closes. Rank 0 may die while this one is waiting for it elsewhere."""
    poll = select.poll()
    poll.register(sys.stdin, select.POLLHUP)
    poll.poll()
    os._exit(0)


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # an orderly exit could wait for the other ranks, which are waiting for this one
    os._exit(0)
