"""A run's data loaders."""

import os
import signal
from collections.abc import Iterable

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from speech_finetune.data.augmentation import SpecAugment
from speech_finetune.data.batch import Batch
from speech_finetune.data.corpus import Corpus
from speech_finetune.data.dataset import BatchDataset
from speech_finetune.data.sampler import (
    BatchLimits,
    Draw,
    Grouping,
    TrainingSampler,
    evaluation_draws,
)
from speech_finetune.training.auto_batches import buckets_of
from speech_finetune.training.plan import Plan
from speech_oomptimizer import Profile

# About nine hours of filterbanks.
_CACHE_BYTES = 1 << 30
# On a CPU the two caches count against the memory limit, and must fit in its margin.
_BUDGET_PER_CACHE = 40


class Loaders:
    def __init__(self, trainer: Trainer, plan: Plan, profile: Profile | None) -> None:
        config, training, evaluation = plan.config, plan.training, plan.evaluation
        self._on_gpu = trainer.strategy.root_device.type == "cuda"
        if config.data.num_workers is None:
            # On a CPU, workers would only take cores from the model.
            spare_cores = (os.cpu_count() or 1) // trainer.num_devices - 1
            config.data.num_workers = max(0, min(4, spare_cores)) if self._on_gpu else 0
        self._workers = config.data.num_workers
        # Each worker would fill a cache of its own.
        self._cache_bytes = 0 if self._workers else _CACHE_BYTES
        if profile and profile.budget_bytes and not self._on_gpu:
            share = profile.budget_bytes // _BUDGET_PER_CACHE
            self._cache_bytes = min(self._cache_bytes, share)

        def grouping(corpus: Corpus) -> Grouping:
            if profile:
                return buckets_of(profile, corpus.examples, config.mode)
            return BatchLimits(int(config.data.batch_size), config.data.max_batch_frames)

        rank, world_size = trainer.global_rank, trainer.world_size
        sampler = TrainingSampler(
            training.examples,
            grouping(training),
            seed=config.seed,
            accumulation=trainer.accumulate_grad_batches,
            rank=rank,
            world_size=world_size,
            next_update=lambda: trainer.global_step,
        )
        self.updates_per_epoch = sampler.updates_per_epoch
        self.training = self._loader(training, sampler, config.spec_augment)
        draws = evaluation_draws(evaluation.examples, grouping(evaluation), rank, world_size)
        self.evaluation = self._loader(evaluation, draws, None)

    def _loader(
        self, corpus: Corpus, draws: Iterable[Draw], augmentation: SpecAugment | None
    ) -> DataLoader[Batch]:
        return DataLoader(
            BatchDataset(corpus.examples, augmentation, self._cache_bytes),
            sampler=draws,
            batch_size=None,
            collate_fn=_as_it_is,
            num_workers=self._workers,
            worker_init_fn=_ignore_ctrl_c,
            pin_memory=self._on_gpu,
        )


def _as_it_is(batch: object) -> object:
    return batch


def _ignore_ctrl_c(worker: int) -> None:
    """The main process still needs batches, to finish its update before it saves."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
