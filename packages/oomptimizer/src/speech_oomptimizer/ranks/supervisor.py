"""Probing through workers that can be ended at any time.

A rank that runs out of memory leaves the others waiting in a collective, and only new processes
recover from that. So the search runs here, in a process that holds no model. Where there are
several supervisors, each runs the same search on the same verdicts.
"""

import multiprocessing
import os
import pickle
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch

from speech_oomptimizer.buckets import Bucket
from speech_oomptimizer.errors import DoesNotFitError, OomptimizerError, described
from speech_oomptimizer.probing.settings import Model, Settings
from speech_oomptimizer.probing.trainer import Result
from speech_oomptimizer.ranks.board import Board, open_board
from speech_oomptimizer.ranks.layout import Distributed, Layout
from speech_oomptimizer.ranks.worker import serve
from speech_oomptimizer.search.outcome import Outcome, Probe, worst_of

_START_UP_SECONDS = 60
"""For imports and loading weights, on top of a probe's limit."""
_POLL_SECONDS = 0.02


def with_ranks(
    model: Model,
    settings: Settings,
    distributed: Distributed,
    layout: Layout,
    work: Callable[[Probe], Result],
) -> Result:
    if settings.device.type == "cuda" and layout.ranks_on_node > torch.cuda.device_count():
        raise OomptimizerError(
            f"{layout.ranks_on_node} ranks need as many GPUs, and torch sees "
            f"{torch.cuda.device_count()}. Start fewer."
        )
    try:
        # multiprocessing's own pickler would let the workers write to the caller's weights.
        pickled_model = pickle.dumps(model)
        pickle.dumps(settings)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise OomptimizerError(
            f"The model cannot be sent to the ranks ({described(error)}). Pass a class or a "
            "function from the top level of a module, or a functools.partial of one."
        ) from error
    settings = replace(
        settings,
        strategy=distributed.strategy,
        world_size=layout.world_size,
        ranks_on_node=layout.ranks_on_node,
    )
    seconds = distributed.timeout_seconds
    with open_board(layout, seconds + 2 * _START_UP_SECONDS) as board:
        supervisor = _Supervisor(pickled_model, settings, layout, board, seconds)
        try:
            return work(supervisor.probe)
        finally:
            supervisor.end_workers()


class _Worker(NamedTuple):
    rank: int
    process: BaseProcess
    line: Connection


class _Supervisor:
    def __init__(
        self, pickled_model: bytes, settings: Settings, layout: Layout, board: Board, seconds: float
    ) -> None:
        self._pickled_model, self._settings, self._layout = pickled_model, settings, layout
        self._board, self._seconds = board, seconds
        self._workers: list[_Worker] = []
        self._round = 0

    def probe(self, bucket: Bucket, size: int) -> Outcome:
        if not self._workers:
            self._start_workers()
            self._collect("starting", self._seconds + _START_UP_SECONDS)
        for worker in self._workers:
            with suppress(OSError):  # Its death shows when the replies are read.
                worker.line.send((bucket, size))
        replies = self._collect(f"probing {size} of the bucket {bucket.bin}", self._seconds)
        outcome = worst_of([Outcome(**reply["outcome"]) for reply in replies])
        if outcome.status == "oom":
            self.end_workers()
        return outcome

    def _start_workers(self) -> None:
        context = multiprocessing.get_context("spawn")
        first, address = self._layout.first_rank, self._board.address
        address = address._replace(prefix=f"{address.prefix}/workers/{self._round}")
        for rank in range(first, first + self._layout.own_ranks):
            ours, theirs = context.Pipe()
            arguments = theirs, self._pickled_model, self._settings, rank, address
            process = context.Process(target=serve, args=arguments)
            process.start()
            theirs.close()
            self._workers.append(_Worker(rank, process, ours))

    def end_workers(self) -> None:
        # All are stopped first, or the survivors would print errors about their peers.
        for number in signal.SIGSTOP, signal.SIGKILL:
            for worker in self._workers:
                for send in os.kill, os.killpg:
                    with suppress(OSError):
                        send(worker.process.pid or 0, number)
        while self._workers:
            worker = self._workers.pop()
            worker.process.join()
            worker.line.close()

    def _collect(self, activity: str, seconds: float) -> list[dict[str, Any]]:
        """Return every rank's reply, or only that of the first to run out of memory."""
        self._round += 1
        board, verdict = self._board, f"{self._round}/verdict"
        keys = {rank: f"{self._round}/{rank}" for rank in range(self._layout.world_size)}
        waiting = {worker.line: worker for worker in self._workers}
        silent, deadline = list(keys), time.monotonic() + seconds
        while not board.has(verdict):
            if not waiting:
                time.sleep(_POLL_SECONDS)
            ready = [waiting.pop(line) for line in wait(waiting, _POLL_SECONDS * bool(waiting))]  # type: ignore[call-overload]
            replies = {worker.rank: _reply_of(worker, activity) for worker in ready}
            # A death explains the errors that it causes in the other ranks.
            for rank, reply in sorted(replies.items(), key=lambda item: "died" not in item[1]):
                if "error" in reply or reply.get("outcome", {}).get("status") == "oom":
                    board.post(verdict, reply)
                else:
                    board.post(keys[rank], reply)
            if not (silent := [rank for rank in silent if not board.has(keys[rank])]):
                board.post(verdict, None)
            elif time.monotonic() > deadline:
                board.post(verdict, {"error": _no_answer(silent, activity, seconds)})
        if (reply := board.read(verdict)) is None:
            return [board.read(key) for key in keys.values()]
        if "error" in reply:
            raise (DoesNotFitError if "does_not_fit" in reply else OomptimizerError)(reply["error"])
        return [reply]


def _reply_of(worker: _Worker, activity: str) -> dict[str, Any]:
    with suppress(EOFError, OSError):
        reply: dict[str, Any] = worker.line.recv()
        return reply
    worker.process.join(timeout=5)
    code = worker.process.exitcode or 0
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    advice = (
        "If the system ran out of memory, lower the memory limit."
        if code == -signal.SIGKILL
        else "Its own messages are above."
    )
    return {"error": f"Rank {worker.rank} {how} while {activity}. {advice}", "died": True}


def _no_answer(ranks: list[int], activity: str, seconds: float) -> str:
    return (
        f"Rank {', '.join(map(str, ranks))} did not answer within {seconds:g} seconds while "
        f"{activity}. One rank that hangs holds up the rest. If steps are only slow, raise the "
        "probes' time limit (--probe-timeout-seconds)."
    )
