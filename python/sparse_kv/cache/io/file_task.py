"""Tasks that read or write a file. They are Python, so they run on a thread of their own while the pool waits."""

import threading
from collections.abc import Callable

from sparse_kv.core.native import cpu


class FileTask:
    """Work for a CPUInfer pool."""

    def __init__(self, job: Callable[[], None]) -> None:
        self._job = job

    def start(self, pool: cpu.Pool, submit: Callable[[cpu.Task], None], errors: list[Exception]) -> None:
        """Takes a turn through `submit`. The thread is no daemon, so a save that is queued at exit still finishes."""
        turn = cpu.Turn()
        # The thread keeps the pool, whose destructor would wait for the turn while it holds the GIL.
        thread = threading.Thread(target=self._run, args=(turn, pool, errors), name="sparse_kv file", daemon=False)
        try:
            submit(turn.task())
            thread.start()
        except BaseException:
            if thread.ident is None:
                turn.end()
            raise

    def _run(self, turn: cpu.Turn, pool: cpu.Pool, errors: list[Exception]) -> None:
        if not turn.wait():
            return
        try:
            self._job()
        except Exception as error:
            errors.append(error)
        finally:
            turn.end()
