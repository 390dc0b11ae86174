"""Probes in this process."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from lightning.pytorch import Trainer

from speech_oomptimizer.buckets import Bucket
from speech_oomptimizer.errors import DoesNotFitError, ModelError, OomptimizerError, described
from speech_oomptimizer.meters.choice import build_meter
from speech_oomptimizer.meters.meter import Meter, is_out_of_memory
from speech_oomptimizer.meters.storages import cpu_tensors_in_sight
from speech_oomptimizer.probing.batches import worst_batch
from speech_oomptimizer.probing.collectives import gloo_kept_in_sight
from speech_oomptimizer.probing.layer_drop import run_every_layer
from speech_oomptimizer.probing.own_copy import convert_in_place, own_copy, sparing_the_caller
from speech_oomptimizer.probing.schema import read_schema
from speech_oomptimizer.probing.settings import Model, Settings
from speech_oomptimizer.probing.steps import Steps
from speech_oomptimizer.probing.trainer import Result, build_trainer, quiet_lightning, while_fitting
from speech_oomptimizer.search.outcome import Outcome, Probe
from speech_oomptimizer.sizes import shown


def with_probe(model: Model, settings: Settings, work: Callable[[Probe], Result]) -> Result:
    """Set up a copy of the model for training, and hand `work` the means to probe it."""
    with sparing_the_caller(model, settings.device), quiet_lightning():
        meter = build_meter(
            settings.device,
            settings.memory_limit,
            settings.memory_fraction,
            dry_run=settings.dry_run,
            for_gpu=settings.for_gpu,
            sharers=settings.ranks_on_node,
        )
        try:
            with meter.watching(), _explained("Setting the model up", meter):
                return _set_up_and_work(model, settings, meter, work)
        finally:
            gc.collect()  # A trainer and its model refer to each other.
            torch.cuda.empty_cache()


def _set_up_and_work(
    model: Model, settings: Settings, meter: Meter, work: Callable[[Probe], Result]
) -> Result:
    torch.default_generator.manual_seed(0)
    own, precision = own_copy(model, settings)
    if settings.dry_run:
        convert_in_place(own)
    trainer = build_trainer(settings, precision)
    return while_fitting(trainer, own, settings, lambda: work(_Prober(trainer, settings, meter)))


class _Prober:
    def __init__(self, trainer: Trainer, settings: Settings, meter: Meter) -> None:
        self._model, self._meter = trainer.lightning_module, meter
        self._schema = read_schema(self._model)
        self._steps = Steps(trainer)
        run_every_layer(self._model)
        self._is_warm = False
        # DDP makes its buckets anew in the second step.
        self._warm_up_rounds = 2 if settings.strategy else 1
        self._uses_gloo = bool(settings.strategy) and meter.device.type == "cpu"
        # The CPU meter cannot see the real buckets, which C++ holds.
        if settings.simulate_ddp or (self._uses_gloo and settings.strategy != "fsdp2"):
            trained = (p for p in self._model.parameters() if p.requires_grad)
            self._ddp_buckets = [torch.empty_like(parameter) for parameter in trained]

    def __call__(self, bucket: Bucket, size: int) -> Outcome:
        return self._warm_up(bucket, min(size, 2)) or self._measure(bucket, size)

    def _warm_up(self, bucket: Bucket, size: int) -> Outcome | None:
        """The first step allocates the optimizer's state only at its end, so it peaks too low.

        Return an outcome only if memory runs out.
        """
        if not self._is_warm:
            # The profiler complains when it sees a tensor freed that it did not see made.
            _older_than_the_profiler = list(cpu_tensors_in_sight())
            for _ in range(self._warm_up_rounds):
                if (outcome := self._measure(bucket, size)).status == "oom":
                    return outcome
            self._is_warm = True
        return None

    def _measure(self, bucket: Bucket, size: int) -> Outcome:
        def step() -> None:
            with gloo_kept_in_sight() if self._uses_gloo else nullcontext():
                self._steps.take_round(partial(worst_batch, self._schema, bucket, size))

        with _explained(f"The step on {size} of the bucket {bucket.bin}", self._meter):
            outcome = self._meter.measure(step, self._model)
        if outcome.status == "oom":
            self._steps.recover(was_warm=self._is_warm)
            gc.collect()  # The traceback's frames hold the step's tensors.
        return outcome


@contextmanager
def _explained(activity: str, meter: Meter) -> Iterator[None]:
    try:
        yield
    except OomptimizerError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise DoesNotFitError(
                f"The model does not fit in the budget of {shown(meter.budget_bytes)}, even "
                "without a batch."
            ) from error
        raise ModelError(
            f"{activity} failed with {described(error)}\n"
            "That is not a lack of memory. Check the model, and its oomptimizer_schema."
        ) from error
