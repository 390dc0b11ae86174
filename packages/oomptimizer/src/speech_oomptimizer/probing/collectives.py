"""Gloo's threads, which the profiler only sees while they run a collective."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

_SECONDS_TO_YIELD = 0.002
_SECONDS_TO_SETTLE = 0.02


@contextmanager
def gloo_kept_in_sight() -> Iterator[None]:
    """For a step that every rank takes under the profiler.

    The last thread to let go of a collective frees its buffers. Were that gloo's, they would count
    for the rest of the step. So we hold each collective until the next has ended.
    """
    own_wait = vars(dist.Work)["wait"]
    latest: deque[dist.Work] = deque(maxlen=1)

    def wait(work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        has_ended = own_wait(work, *args, **kwargs)
        time.sleep(_SECONDS_TO_YIELD)  # Gloo's thread may be waiting for this core.
        latest.append(work)
        return has_ended

    dist.Work.wait = wait  # type: ignore[method-assign, assignment]
    try:
        yield
        # On torch 2.4, a thread that closes its record after the profiler stops corrupts the heap.
        dist.barrier()
        # It also crashes if the meter comes upon a tensor that a thread, awaiting the GIL, frees.
        time.sleep(_SECONDS_TO_SETTLE)
    finally:
        dist.Work.wait = own_wait  # type: ignore[method-assign]
