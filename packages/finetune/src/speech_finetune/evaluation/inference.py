"""A loaded model, on a device, ready to score and translate."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from speech_finetune.checkpoint.source import ModelSource
from speech_finetune.checkpoint.store import load_model
from speech_finetune.data.batch import Batch, Targets
from speech_finetune.errors import FinetuneError, abridged, first_line
from speech_finetune.evaluation.decoding import decode
from speech_finetune.evaluation.losses import LABEL_SMOOTHING, loss_sums
from speech_finetune.model.unity import SourceIds

log = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise FinetuneError(
            f"The device '{name}' cannot be used ({first_line(error)}). Use auto, cpu or cuda:N."
        ) from error
    return torch.device(name)


class Inference:
    def __init__(
        self,
        source: ModelSource,
        device: torch.device,
        *,
        with_speech: bool = True,
        with_text: bool = False,
        with_t2u: bool = False,
    ) -> None:
        parts = {"with_speech": with_speech, "with_text": with_text, "with_t2u": with_t2u}
        self._model = load_model(source).path(**parts).to(device)
        self._text = source.vocabulary.text
        self._device = device
        self._cut_off: list[object] = []

    @torch.inference_mode()
    def losses(self, batch: Batch) -> Tensor:
        batch = batch._replace(
            features=batch.features.to(self._device),
            text=self._move(batch.text),
            units=batch.units and self._move(batch.units),
            source_texts=self._move_texts(batch.source_texts),
        )
        return loss_sums(self._model, batch, LABEL_SMOOTHING)

    def translate(
        self,
        sources: tuple[Tensor, list[int], SourceIds | None],
        languages: Sequence[str],
        names: Sequence[object],
        beam_size: int,
    ) -> list[str]:
        """`names` are for `warn_of_cuts`."""
        prompts = [self._text.prompt(language) for language in languages]
        features, frames, texts = sources
        features, texts = features.to(self._device), self._move_texts(texts)
        decoded = decode(self._model, features, frames, prompts, beam_size=beam_size, texts=texts)
        self._cut_off += [name for name, out in zip(names, decoded, strict=True) if out.is_cut_off]
        return [self._text.decode(out.ids) for out in decoded]

    def warn_of_cuts(self) -> None:
        if self._cut_off:
            log.warning(
                "%d translation(s) did not end, and were cut at the length limit: %s.",
                len(self._cut_off),
                abridged(self._cut_off, 5),
            )

    def _move_texts(self, texts: SourceIds | None) -> SourceIds | None:
        return texts and texts._replace(ids=texts.ids.to(self._device))

    def _move(self, targets: Targets) -> Targets:
        return targets._replace(
            inputs=targets.inputs.to(self._device),
            scored=targets.scored.to(self._device),
            labels=targets.labels.to(self._device),
        )
