"""Loader workers that start and stop reliably in a cluster job."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
from typing import Any

_PATIENCE_SECONDS = 5.0


def outlive_stop_signals(worker: int) -> None:
    """Keep a loader worker alive when a scheduler signals the whole job, or its rank would crash before saving.

    SIGTERM from the worker's own parent still ends it.
    """
    if not hasattr(signal, "sigwaitinfo"):
        return

    parent = multiprocessing.parent_process()  # under forkserver, the system's parent is the server

    def wait_for_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != (parent.pid if parent else os.getppid()):
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT})
    threading.Thread(target=wait_for_parent, daemon=True).start()


class _WatchedProcess(multiprocessing.Process):
    """Is forked again if it does not get as far as `run`."""

    _sign_of_life: Any

    @staticmethod
    def _Popen(process: Any) -> Any:
        for attempt in itertools.count():
            watch, process._sign_of_life = multiprocessing.Pipe(duplex=False)
            with watch:
                with process._sign_of_life:
                    child: Any = multiprocessing.Process._Popen(process)
                if watch.poll(_PATIENCE_SECONDS * 2**attempt):  # the child has closed its end, or died
                    return child
            child.kill()
            child.wait()

    def run(self) -> None:
        self._sign_of_life.close()
        super().run()


class _WatchedForks(multiprocessing.context.BaseContext):
    _name, Process = "fork", _WatchedProcess


def worker_context() -> multiprocessing.context.BaseContext | None:
    """How to start workers, or None for the usual way.

    Before Python 3.11.10, a child hangs inside fork if a native thread was just entering Python (CPython's gh-112275).
    The threads of torch.distributed do that after a collective, so now and then a job would wait for ever.
    """
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return _WatchedForks() if method == "fork" and sys.version_info < (3, 11, 10) else None
