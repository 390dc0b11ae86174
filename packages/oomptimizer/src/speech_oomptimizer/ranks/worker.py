"""One rank. It takes orders from its supervisor, which is also the one to end it."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from dataclasses import asdict, replace
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from speech_oomptimizer.errors import DoesNotFitError, ModelError, OomptimizerError, described
from speech_oomptimizer.probing.prober import with_probe
from speech_oomptimizer.probing.settings import Settings
from speech_oomptimizer.ranks.board import StoreAddress
from speech_oomptimizer.search.outcome import Probe

_PR_SET_PDEATHSIG = 1


def serve(
    line: Connection, pickled_model: bytes, settings: Settings, rank: int, store: StoreAddress
) -> None:
    """Reply `ready` once, and then with an `outcome` to each order, or else with an `error`."""

    def take_orders(probe: Probe) -> None:
        line.send({"ready": True})
        while True:
            try:
                outcome = probe(*line.recv())
            except OomptimizerError as error:
                # Lightning's teardown might wait for the other ranks.
                _report(line, rank, error)
            line.send({"outcome": asdict(replace(outcome, rank=rank))})

    _end_with_the_supervisor()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # stdout is for the result.
    try:
        settings = _join(settings, rank, store)
        with_probe(pickle.loads(pickled_model), settings, take_orders)
    except Exception as error:
        _report(line, rank, error)


def _report(line: Connection, rank: int, error: Exception) -> None:
    """Never returns: were this rank to exit, the others' errors could hide its own."""
    if isinstance(error, DoesNotFitError):
        line.send({"error": f"Rank {rank}: {error.reason}", "does_not_fit": True})
    else:
        is_ours = isinstance(error, OomptimizerError)
        if isinstance(error, ModelError) or not is_ours:
            traceback.print_exception(error.__cause__ if is_ours else error)
        line.send({"error": f"Rank {rank}: {error if is_ours else described(error)}"})
    threading.Event().wait()


def _end_with_the_supervisor() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # So that whatever the model starts can be ended with it.
    if sys.platform == "linux":  # This works even while native code holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _join(settings: Settings, rank: int, store: StoreAddress) -> Settings:
    node, local_rank = divmod(rank, settings.ranks_on_node)
    places = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": node,
        "WORLD_SIZE": settings.world_size,
        "LOCAL_WORLD_SIZE": settings.ranks_on_node,
    }
    os.environ.update({name: str(value) for name, value in places.items()})
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // settings.ranks_on_node))
    if on_gpu := settings.device.type == "cuda":
        settings = replace(settings, device=torch.device("cuda", local_rank))
        torch.cuda.set_device(settings.device)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store.connect(),
        rank=rank,
        world_size=settings.world_size,
        timeout=store.timeout,
    )
    return settings
