"""Filling a sampler's orders."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from speech_finetune.data.audio import UnusableAudioError, load_audio
from speech_finetune.data.augmentation import SpecAugment
from speech_finetune.data.batch import Batch, collate
from speech_finetune.data.example import Example
from speech_finetune.data.features import FRAMES_PER_SECOND, filterbank
from speech_finetune.data.sampler import Draw
from speech_finetune.errors import FinetuneError


class BatchDataset(Dataset[Batch]):
    def __init__(
        self,
        examples: Sequence[Example],
        augmentation: SpecAugment | None = None,
        cache_bytes: int = 0,
    ) -> None:
        self._examples = examples
        self._augmentation = augmentation
        self._cache: dict[int, Tensor] = {}
        self._room = cache_bytes

    def __getitem__(self, draw: Draw) -> Batch:
        features = [self._features(index) for index in draw.indices]
        if self._augmentation is not None:
            random = np.random.default_rng(draw.seed)
            features = [self._augmentation.apply(clip, random) for clip in features]
        return collate([self._examples[index] for index in draw.indices], features, draw)

    def _features(self, index: int) -> Tensor:
        if index in self._cache:
            return self._cache[index]
        example = self._examples[index]
        try:
            seconds = math.ceil(example.frames / FRAMES_PER_SECOND) + 1
            features = filterbank(load_audio(example.row.audio, seconds))
        except UnusableAudioError as error:
            raise FinetuneError(
                f"{example.row.place}: {example.row.audio} has changed or gone since it was "
                "checked. Restore it, and run the command again."
            ) from error
        # Every clip comes once an epoch, so evicting one for another would gain nothing.
        if features.nbytes <= self._room:
            self._cache[index] = features
            self._room -= features.nbytes
        return features
