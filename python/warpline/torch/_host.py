"""Runs the plans that the host starts: those of CPU tensors, barriers, and receives from anyone."""

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from warpline._core import Comm, Request
from warpline._errors import Error, TimeoutError
from warpline.torch._plan import Plan, is_plain_real, run_steps
from warpline.torch._uncompiled import uncompiled
from warpline.torch._work import EndedWork, Work

_numbers = itertools.count(1)


class Threads:
    """A pool that never makes a job wait, since a future's callback may wait for another future."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []

    def run(self, job: Callable[[], None]) -> None:
        if not self._idle.acquire(blocking=False):
            thread = threading.Thread(target=self._serve, name="warpline backend", daemon=True)
            thread.start()
            self._threads.append(thread)
        self._jobs.put(job)

    def join(self) -> None:
        threads, self._threads, self._idle = self._threads, [], threading.Semaphore(0)
        for _ in threads:
            self._jobs.put(None)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join()

    def _serve(self) -> None:
        idle = self._idle
        while job := self._jobs.get():
            job()
            del job  # An idle thread must keep no tensor alive.
            idle.release()


class HostQueue:
    """Keeps a group's collectives on the host in the order of their calls.

    The library advances a plan that has only transfers by itself. One with steps needs Python, so
    it goes in the backlog, which one thread works through. While the backlog has any plan, all
    later ones go there too, so the end of a collective implies the copies of those before it.
    """

    def __init__(self, comm: Comm) -> None:
        self.comm = comm
        self.threads = Threads()
        self._in_flight: deque[HostWork] = deque()  # These were started outside the backlog.
        self._backlog: deque[HostWork] = deque()  # The first of these is running.
        self._lock = threading.RLock()
        # This is the number of the latest collective that has a future, and its end.
        self._latest_future: tuple[int, threading.Event | None] = 0, None

    def try_allreduce(self, tensor: Tensor, op: Any, seconds: float) -> bool:
        """Runs the usual allreduce, and returns False for any that needs a plan."""
        if self._backlog or not tensor.is_cpu or not is_plain_real(tensor):
            return False
        self.comm.allreduce(tensor, op=op, timeout=seconds)
        return True

    def submit(self, plan: Plan, seconds: float, is_async: bool) -> Work:
        if (
            not (is_async or self._backlog or plan.before or plan.after)
            and len(plan.transfers) == 1
        ):
            method, arguments, options = plan.transfers[0]
            getattr(self.comm, method)(*arguments, **options, timeout=seconds)
            return EndedWork(plan.outputs)
        work = HostWork(self, plan, seconds)
        if not plan.collectives:
            work.start()
        elif self._backlog or plan.before or plan.after:
            self._defer(work, is_async)
        else:
            work.start()
            self.forget_ended()
            self._in_flight.append(work)
        return work

    def forfeit(self, collectives: int, seconds: float) -> None:
        """Fails this rank's next collectives on the other ranks, in their place in the order."""
        plan = Plan(collectives)
        plan.before = [self.comm._forfeit] * collectives
        if self._backlog:
            self._defer(HostWork(self, plan, seconds), is_async=True)
        else:
            run_steps(plan.before)

    def forget_ended(self) -> None:
        with self._lock:
            while self._in_flight and self._in_flight[0].is_completed():
                self._in_flight.popleft()

    def finish(self, seconds: float) -> None:
        """Waits for the collectives in flight, unless the program has given up on one of them."""
        works = [*self._in_flight, *self._backlog]
        if works and not any(work.is_overdue for work in works):
            with suppress(Error):  # A failure is for the collective's own Work to report.
                works[-1].wait(timedelta(seconds=seconds))

    def complete_later(self, work: "HostWork", ended: torch.futures.Future) -> None:
        # Collectives end in order, so only the thread of the oldest need spin.
        earlier, passed = None, threading.Event()
        if work.is_collective and work.number > self._latest_future[0]:
            earlier, self._latest_future = self._latest_future[1], (work.number, passed)

        def complete() -> None:
            if earlier is not None and not work.is_completed():
                earlier.wait()
            work.settle()
            passed.set()
            ended.set_result(work.exception())

        self.threads.run(complete)

    def _defer(self, work: "HostWork", is_async: bool) -> None:
        work.has_run = threading.Event()
        with self._lock:
            self._backlog.append(work)
            if len(self._backlog) > 1:
                return
        if is_async:
            return self.threads.run(self._run_backlog)
        try:
            self._run(work)
        finally:
            if self._pop(work):
                self.threads.run(self._run_backlog)

    def _run_backlog(self) -> None:
        has_more = True
        while has_more:
            self._run(self._backlog[0])
            has_more = self._pop(self._backlog[0])

    def _run(self, work: "HostWork") -> None:
        try:
            for earlier in list(self._in_flight):
                earlier.settle()
            self.forget_ended()
            work.start()
        except Exception as failure:
            work.failure = failure
        else:
            work.settle_transfers()

    def _pop(self, work: "HostWork") -> bool:
        """Takes the running plan out of the backlog, and returns whether there is another."""
        with self._lock:
            self._backlog.popleft()
            if work.has_run is not None:
                work.has_run.set()
            return bool(self._backlog)


@uncompiled
class HostWork(Work):
    def __init__(self, owner: HostQueue, plan: Plan, seconds: float) -> None:
        super().__init__(plan.outputs)
        self.number = next(_numbers)
        self.is_collective = plan.collectives != 0
        self.is_overdue = False  # A timeout that was given to wait() has passed.
        self.has_run: threading.Event | None = None  # Only a plan in the backlog has this.
        self._owner = owner
        self._plan = plan
        self._seconds = seconds
        self._requests: list[Request] = []
        self._lock = threading.Lock()

    def start(self) -> None:
        plan, comm, attempts = self._plan, self._owner.comm, 0
        try:
            if plan.before:
                run_steps(plan.before)
            for method, arguments, options in plan.transfers:
                attempts += 1  # The comm itself forfeits one that it refuses.
                self._requests.append(getattr(comm, "i" + method)(*arguments, **options))
        finally:
            for transfer in plan.transfers[attempts:]:
                if transfer.is_collective:
                    comm._forfeit()

    def settle(self) -> None:
        """Returns once the operation has ended, which the group's timeout makes certain."""
        if self.has_run is None:
            self.settle_transfers()
        else:
            self.has_run.wait()

    def settle_transfers(self) -> None:
        for request in self._requests:
            try:
                _wait_or_end(request, self._seconds)
            except Error as failure:
                self.failure = self.failure or failure
        self._run_after()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            self._wait_at_most(timeout.total_seconds())
        self.settle()
        self._owner.forget_ended()
        if self.failure is not None:
            raise self.failure
        return True

    def is_completed(self) -> bool:
        if self.has_run is not None:
            return self.has_run.is_set()
        if not all(map(_has_ended, self._requests)):
            return False
        self.settle_transfers()
        return True

    def source_rank(self) -> int:
        return self._requests[0].wait(self._seconds).source

    _source_rank = source_rank

    def _complete(self, ended: torch.futures.Future) -> None:
        if self.is_completed():
            ended.set_result(self.failure)
        else:
            self._owner.complete_later(self, ended)

    def _wait_at_most(self, seconds: float) -> None:
        """Raises if the operation has not ended in time, and leaves it in flight."""
        if self.has_run is not None:
            if not self.has_run.wait(seconds):
                self.is_overdue = True
                raise TimeoutError(f"wait: timed out after {seconds:g} s: a collective is running")
            return
        for request in self._requests:
            try:
                request.wait(seconds)
            except Error:
                if not _has_ended(request):
                    self.is_overdue = True
                    raise

    def _run_after(self) -> None:
        if not self._plan.after:
            return
        with self._lock:
            try:
                if self.failure is None:
                    run_steps(self._plan.after)
            except Exception as failure:
                self.failure = failure
            self._plan.after = []


@uncompiled
class JointWork(Work):
    """Stands for all the operations that were coalesced."""

    def __init__(self, works: Sequence[Any], threads: Threads) -> None:
        outputs: list[Tensor] = [tensor for work in works for tensor in work.result()]
        super().__init__(outputs)
        self._works = works
        self._threads = threads

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all([work.wait(timeout) for work in self._works])

    def is_completed(self) -> bool:
        if not all(work.is_completed() for work in self._works):
            return False
        self.failure = next(filter(None, (work.exception() for work in self._works)), None)
        return True

    def _complete(self, ended: torch.futures.Future) -> None:
        def complete() -> None:
            try:
                self.wait()
            except Exception as failure:
                ended.set_result(failure)
            else:
                ended.set_result(None)

        self._threads.run(complete)


def _has_ended(request: Request) -> bool:
    try:
        return request.test() is not None
    except Error:
        return True


def _wait_or_end(request: Request, seconds: float) -> None:
    """The group's timeout is final. Left in flight, a receive would take a later message."""
    try:
        request.wait(seconds)
    except TimeoutError as lateness:
        request._time_out()
        try:
            request.test()
        except Error:
            raise lateness from None
