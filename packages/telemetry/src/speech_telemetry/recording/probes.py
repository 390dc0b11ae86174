"""Seeing what Lightning has no callback hook for, by wrapping methods for the length of a run."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from speech_telemetry.recording.run import Run
from speech_telemetry.recording.session import Session

_FETCH = "[_TrainingEpochLoop].train_dataloader_next"
_EPOCH = "run_training_epoch"
"""It begins by starting the loader."""


def attach(trainer: Trainer, run: Run) -> ExitStack:
    """Closing the result takes the wrappers off."""
    is_fetching_in_step = False

    def save_checkpoint(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with run.saving():
            return original(*args, **kwargs)

    def load_checkpoint(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run.enter("checkpoints", Session.start_load)
        try:
            return original(*args, **kwargs)
        finally:
            run.leave(Session.end_load)

    def batch_to_device(original: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        # On the device, reading a batch's lengths would wait for all queued work.
        if run.is_training and trainer.training:
            run.count(batch)
        return original(batch, *args, **kwargs)

    # The profiler is told when a fetch begins. The last hook before it would blame the loader for
    # every later callback and logger.
    def start(original: Callable[[str], None], action_name: str) -> None:
        nonlocal is_fetching_in_step
        if action_name in (_FETCH, _EPOCH) and run.is_training:
            is_fetching_in_step = run.timeline.phase not in ("other", "data")
            if is_fetching_in_step:
                run.enter("data")
            else:
                run.timeline.switch("data")
        original(action_name)

    def stop(original: Callable[[str], None], action_name: str) -> None:
        nonlocal is_fetching_in_step
        original(action_name)
        if is_fetching_in_step and action_name == _FETCH:
            is_fetching_in_step = False
            run.leave()
        elif action_name == _EPOCH and run.timeline.phase == "data":
            run.timeline.switch("other")

    wrappers = ExitStack()
    profiler = trainer.profiler  # type: ignore[attr-defined]
    _wrap(wrappers, trainer, save_checkpoint)
    _wrap(wrappers, trainer.strategy, load_checkpoint)
    _wrap(wrappers, trainer.strategy, batch_to_device)
    _wrap(wrappers, profiler, start)
    _wrap(wrappers, profiler, stop)
    return wrappers


def _wrap(wrappers: ExitStack, owner: object, wrapper: Callable[..., Any]) -> None:
    """Put `wrapper` around the method of the same name, on this one object."""
    name = wrapper.__name__
    original = getattr(owner, name)
    if name in vars(owner):
        wrappers.callback(setattr, owner, name, original)
    else:
        wrappers.callback(vars(owner).pop, name, None)
    setattr(owner, name, partial(wrapper, original))
