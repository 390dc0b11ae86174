"""A run's data loaders, and their caches."""

import os
from collections.abc import Iterable

import numpy as np
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from speech_finetune.data.augmentation import SpecAugment
from speech_finetune.data.batch import Batch
from speech_finetune.data.cache import Cache
from speech_finetune.data.dataset import BatchDataset
from speech_finetune.data.example import Examples
from speech_finetune.data.sampler import (
    BatchLimits,
    Draw,
    Grouping,
    TrainingSampler,
    evaluation_draws,
)
from speech_finetune.model.architecture import FBANK_BINS
from speech_finetune.training.auto_batches import buckets_of
from speech_finetune.training.frozen_outputs import FrozenOutputs, is_frozen
from speech_finetune.training.module import FinetuneModule
from speech_finetune.training.plan import Plan
from speech_finetune.training.sharding import ShardedStrategy
from speech_finetune.training.signals import outlast_signals
from speech_oomptimizer import Profile

# On a CPU the caches count against the memory limit, and must fit in its margin.
_BUDGET_PER_CACHES = 20
_CACHES_PER_EVALUATION_CACHE = 4


class Loaders:
    def __init__(
        self, trainer: Trainer, plan: Plan, profile: Profile | None, module: FinetuneModule
    ) -> None:
        config, training, evaluation = plan.config, plan.examples, plan.evaluation.examples
        self._on_gpu = trainer.strategy.root_device.type == "cuda"
        if config.data.num_workers is None:
            # On a CPU, workers would only take cores from the model.
            spare_cores = (os.cpu_count() or 1) // trainer.num_devices - 1
            config.data.num_workers = max(0, min(4, spare_cores)) if self._on_gpu else 0
        self._workers = config.data.num_workers
        self._room = config.data.cache_bytes
        if profile and profile.budget_bytes and not self._on_gpu:
            self._room = min(self._room, profile.budget_bytes // _BUDGET_PER_CACHES)
        # Sharded layers must be run by every rank, whatever each has cached.
        is_sharded = isinstance(trainer.strategy, ShardedStrategy)
        is_cached = not (is_sharded or plan.needs.text) and is_frozen(module.model)
        self._frozen_model = module.model if is_cached else None

        def grouping(examples: Examples) -> Grouping:
            if profile:
                return buckets_of(profile, examples.lengths, config.mode)
            return BatchLimits(int(config.data.batch_size), config.data.max_batch_frames)

        rank, world_size = trainer.global_rank, trainer.world_size
        draws = evaluation_draws(evaluation.lengths, grouping(evaluation), rank, world_size)
        share = self._room // _CACHES_PER_EVALUATION_CACHE
        self.evaluation, module.evaluation_outputs = self._loader(evaluation, draws, None, share)
        sampler = TrainingSampler(
            training.lengths,
            grouping(training),
            seed=config.seed,
            accumulation=trainer.accumulate_grad_batches,
            rank=rank,
            world_size=world_size,
            next_update=lambda: trainer.global_step,
            portions=plan.portions,
        )
        self.updates_per_epoch = sampler.updates_per_epoch
        augmentation = config.spec_augment if config.spec_augment.enabled else None
        self.training, module.training_outputs = self._loader(
            training, sampler, augmentation, self._room
        )

    def _loader(
        self,
        examples: Examples,
        draws: Iterable[Draw],
        augmentation: SpecAugment | None,
        budget: int,
    ) -> tuple[DataLoader[Batch], FrozenOutputs | None]:
        lengths, frozen = examples.lengths, None
        order = np.argsort(lengths.frames, kind="stable")
        if self._frozen_model is not None and augmentation is None:
            frozen = FrozenOutputs(self._frozen_model, lengths, order, budget)
            cache = frozen.cache
            dataset = BatchDataset(examples, frozen_outputs=cache)
        else:
            cache = Cache(lengths.frames, FBANK_BINS, order, budget)
            dataset = BatchDataset(examples, augmentation, features=cache)
        self._room -= cache.nbytes
        loader = DataLoader(
            dataset,
            sampler=draws,
            batch_size=None,
            collate_fn=_as_it_is,
            num_workers=self._workers,
            multiprocessing_context="fork" if self._workers else None,  # To share the caches.
            worker_init_fn=outlast_signals,
            pin_memory=self._on_gpu,
        )
        return loader, frozen


def _as_it_is(batch: object) -> object:
    return batch
