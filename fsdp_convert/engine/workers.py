"""Threads that work through a stream of jobs, and multiply while storage keeps them waiting."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from fsdp_convert.distributed.group import Group

MOST_THREADS = 32
_IN_FLIGHT_BYTES = 256 << 20
_SAMPLE_SECONDS = 0.1


class Job(NamedTuple):
    memory: int  # the bytes that it takes while it runs
    read: Callable[[], Callable[[], object]]  # returns the rest of its work
    is_small: bool = False  # its time goes to Python, so threads would only queue for the interpreter


class _Workers:
    def __init__(self, jobs: Iterator[Job], group: Group, width: int, cores: int) -> None:
        self.jobs, self.group, self.upcoming = jobs, group, next(jobs, None)
        self.width, self.cores = width, cores  # how many jobs may run at once; large ones may use every core
        self.turn = threading.Condition()
        self.in_flight = self.running = 0
        self.reading: set[int] = set()
        self.failure: BaseException | None = None
        self.drained = threading.Event()
        self.threads: list[threading.Thread] = []

    def add(self, count: int) -> None:
        for _ in range(count):
            self.threads.append(threading.Thread(target=self._work, daemon=True))
            self.threads[-1].start()

    def _work(self) -> None:
        torch.get_num_threads()  # torch sets a thread up at its first use, which would otherwise undo the next line
        torch.set_num_threads(1)  # blocks are the unit of parallelism, and results must not depend on thread counts
        job = None
        try:
            while job := self._take(job):
                self.group.check()
                self.reading.add(threading.get_ident())
                finish = job.read()
                self.reading.remove(threading.get_ident())
                finish()
        except BaseException as error:
            self.fail(error)
        finally:
            self.drained.set()

    def _need_not_wait(self) -> bool:
        if self.failure or self.upcoming is None:
            return True
        most = self.width if self.upcoming.is_small else max(self.width, self.cores)
        return self.in_flight < _IN_FLIGHT_BYTES and self.running < most

    def _take(self, finished: Job | None) -> Job | None:
        """The next job, once it may start. Another thread is woken only if there is something for it to do."""
        with self.turn:
            if finished:
                self.in_flight, self.running = self.in_flight - finished.memory, self.running - 1
            self.turn.wait_for(self._need_not_wait)
            if job := None if self.failure else self.upcoming:
                self.in_flight, self.running = self.in_flight + job.memory, self.running + 1
                self.upcoming = next(self.jobs, None)
            if self._need_not_wait():
                self.turn.notify()
            return job

    def widen(self) -> None:
        """Let twice as many jobs run at once."""
        with self.turn:
            self.width = max(self.width, min(2 * self.running, MOST_THREADS))
            self.turn.notify()
        self.add(self.width - len(self.threads))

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
    """Without a given number of threads, start with one a core, and double them while all wait for reads.

    Small jobs start on one thread, and spread in the same way.
    """
    cores = min(group.cores, 8)  # beyond that they only queue for the interpreter
    workers, torch_threads = _Workers(jobs, group, threads or 1, cores), torch.get_num_threads()
    try:
        workers.add(threads or cores)
        wall, busy = time.monotonic(), workers.demand()
        while not workers.drained.wait(_SAMPLE_SECONDS):
            waited, worked = time.monotonic() - wall, workers.demand() - busy
            wall, busy = wall + waited, busy + worked
            is_idle = worked < 0.5 * min(cores, 2, workers.running) * waited
            if threads is None and is_idle and len(workers.reading) >= 0.75 * workers.running:
                workers.widen()
            elif threads is None and worked > waited:  # the storage keeps up again
                workers.width = max(1, workers.width * 3 // 4)
    except BaseException as error:
        workers.fail(error)
    finally:
        for thread in workers.threads:
            thread.join()
        torch.set_num_threads(torch_threads)
    if workers.failure:
        raise workers.failure
