"""Threads that work through a stream of jobs, and multiply while storage keeps them waiting."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch

from fsdp_convert.ranks.group import Group

MOST_THREADS = 32
_IN_FLIGHT_BYTES = 256 << 20
_SAMPLE_SECONDS = 0.1

# The memory that a job takes, and its reading, which returns the rest of its work.
Job = tuple[int, Callable[[], Callable[[], object]]]


class _Workers:
    def __init__(self, jobs: Iterator[Job], group: Group) -> None:
        self.jobs, self.group = jobs, group
        self.turn = threading.Condition()
        self.in_flight = 0
        self.reading: set[int] = set()
        self.failure: BaseException | None = None
        self.drained = threading.Event()
        self.threads: list[threading.Thread] = []

    def add(self, count: int) -> None:
        for _ in range(count):
            self.threads.append(threading.Thread(target=self._work, daemon=True))
            self.threads[-1].start()

    def _work(self) -> None:
        torch.set_num_threads(1)  # bands are the unit of parallelism, and results must not depend on thread counts
        size = 0
        try:
            while True:
                with self.turn:
                    self.in_flight, size = self.in_flight - size, 0
                    self.turn.notify_all()
                    self.turn.wait_for(lambda: self.in_flight < _IN_FLIGHT_BYTES or self.failure)
                    if self.failure or (job := next(self.jobs, None)) is None:
                        return
                    size, read = job
                    self.in_flight += size
                self.group.check()
                self.reading.add(threading.get_ident())
                finish = read()
                self.reading.remove(threading.get_ident())
                finish()
        except BaseException as error:
            self.fail(error)
        finally:
            self.drained.set()

    def demand(self) -> float:
        """Seconds for which the threads ran or were ready to run. On a busy machine they wait for cores, not reads."""
        queued = 0
        for thread in self.threads:
            with suppress(OSError):
                queued += int(Path(f"/proc/self/task/{thread.native_id}/schedstat").read_text().split()[1])
        return time.process_time() + queued / 1e9

    def fail(self, error: BaseException) -> None:
        with self.turn:
            self.failure = self.failure or error
            self.turn.notify_all()


def run_jobs(jobs: Iterator[Job], group: Group, threads: int | None) -> None:
    """Without a given number of threads, start with about one a core, and double them while all wait for reads."""
    workers, torch_threads = _Workers(jobs, group), torch.get_num_threads()
    cores = min(group.cores, 8)  # beyond that they only queue for the interpreter
    try:
        workers.add(threads or cores + 2)  # two more keep the cores busy while others wait for the disk
        wall, busy = time.monotonic(), workers.demand()
        while not workers.drained.wait(_SAMPLE_SECONDS):
            waited, worked = time.monotonic() - wall, workers.demand() - busy
            wall, busy = wall + waited, busy + worked
            is_starved = worked < 0.4 * min(cores, 2) * waited and len(workers.reading) >= 0.75 * len(workers.threads)
            if threads is None and is_starved:
                workers.add(min(len(workers.threads), MOST_THREADS - len(workers.threads)))
    except BaseException as error:
        workers.fail(error)
    finally:
        for thread in workers.threads:
            thread.join()
        torch.set_num_threads(torch_threads)
    if workers.failure:
        raise workers.failure
