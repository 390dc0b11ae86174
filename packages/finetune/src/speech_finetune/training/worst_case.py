"""The training module as speech-oomptimizer needs it: able to make its own worst batches."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from speech_finetune.checkpoint.store import architecture_of
from speech_finetune.data.batch import Batch, collate
from speech_finetune.data.check import require_mode
from speech_finetune.data.example import FRAMES_PER_SOURCE_ID, Example, Row
from speech_finetune.data.features import FRAMES_PER_SECOND
from speech_finetune.data.sampler import Draw
from speech_finetune.model.architecture import FBANK_BINS, FRAMES_PER_POSITION
from speech_finetune.model.unity import UnitY
from speech_finetune.modes import Mode
from speech_finetune.training.config import ModelConfig, RunConfig
from speech_finetune.training.freezing import Needs
from speech_finetune.training.module import FinetuneModule
from speech_finetune.training.mup import with_shapes
from speech_finetune.training.skipping import Skipping
from speech_oomptimizer import FeatureFrames, LabelsType, NeuralType

TextLength = Callable[[int, int], int]
"""From a bucket's frames and units to the longest text among its examples."""

_NOWHERE = Row(Path(), 0, Path(), "", "", None)
_ANY_ID = 4  # The first that is not padding or another mark.
_FEWEST_IDS = 3


def usual_text_length(frames: int, units: int) -> int:
    """Speech has 50 units a second, and fast speech 12 pieces."""
    return units * 12 // 50


class _NeverSkipping(Skipping):
    """Noise may overflow in float16, and that says nothing about memory."""

    def judge(self, trainer: Trainer, optimizer: Optimizer, norm: Tensor) -> tuple[Tensor, Tensor]:
        self._statistics, self._batches = None, []
        return norm, norm


class WorstCaseModule(FinetuneModule):
    """A bucket's input is in seconds. Its output counts units if the mode trains them, and
    otherwise text ids.
    """

    def __init__(
        self,
        model: UnitY,
        config: RunConfig,
        text_length: TextLength = usual_text_length,
        needs: Needs | None = None,
    ) -> None:
        super().__init__(model, config, needs)
        self.skipping = _NeverSkipping(self.model)
        self._text_length = text_length

    @property
    def oomptimizer_schema(self) -> dict[str, Any]:
        frames = FeatureFrames(FBANK_BINS, FRAMES_PER_SECOND)
        return {
            "cls": self._batch,
            "inputs": [
                {"type": NeuralType(("B", "T", "D"), frames), "seq_length": "input"},
                {
                    "type": NeuralType(("B", "T"), LabelsType()),
                    "seq_length": "output",
                    "vocab_size": 1,
                },
            ],
        }

    def _batch(self, features: Tensor, output: Tensor) -> Batch:
        (rows, frames, _), length = features.shape, output.size(1)
        text = self._text_length(frames, length) if self.config.mode.trains_units else length
        text_ids = [_ANY_ID] * max(_FEWEST_IDS, text)
        unit_ids = [_ANY_ID] * max(_FEWEST_IDS, length) if self.config.mode.trains_units else None
        draw = Draw([0] * rows, update_tokens=(1, 1), seed=0)
        if not hasattr(self.model, "speech_encoder"):
            source_ids = [_ANY_ID] * -(-frames // FRAMES_PER_SOURCE_ID)
            return collate([Example(_NOWHERE, 0, text_ids, unit_ids, source_ids)] * rows, [], draw)
        examples = [Example(_NOWHERE, frames, text_ids, unit_ids)] * rows
        batch = collate(examples, [torch.empty(0, FBANK_BINS)] * rows, draw)
        batch = batch._replace(features=features, frames=[frames] * rows)
        # Padding costs masks and copies, which rows of one length would not show.
        shorter = frames - FRAMES_PER_POSITION * self.model.architecture.adaptor_stride
        if rows > 1:
            batch.frames[-1] = max(shorter, min(frames, 2 * FRAMES_PER_POSITION))
        return batch


def untrained_module(name: str, mode: Mode, freeze: Sequence[str]) -> WorstCaseModule:
    architecture = architecture_of(name)
    require_mode(architecture, mode, name)
    names = [freeze] if isinstance(freeze, str) else freeze
    model = with_shapes(UnitY(architecture), is_new=False)
    return WorstCaseModule(model, RunConfig(mode, model=ModelConfig(freeze=[*names])))
