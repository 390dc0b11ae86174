"""Giving each target the units of its recording."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from speech_finetune.checkpoint.adapter import fingerprint
from speech_finetune.data.audio import UnusableAudioError, load_audio
from speech_finetune.data.measuring import Clip
from speech_finetune.errors import FinetuneError
from speech_finetune.files import user_path
from speech_finetune.preparing.fitted import Fitted, Recipe, find_fitted
from speech_finetune.preparing.journal import Journal
from speech_finetune.preparing.options import Options
from speech_finetune.preparing.targets import Target, Targets
from speech_finetune.progress import progress_bar
from speech_finetune.speech import kmeans, released
from speech_finetune.speech.extractor import ExtractorSource, open_extractor
from speech_finetune.vocab.units import METAS_UNIT_COUNT, UnitTokenizer

log = logging.getLogger(__name__)

_FEWEST_FRAMES_TO_FIT, _FRAMES_PER_CENTROID = 100_000, 50
_LONGEST_SECONDS = 600


class Extraction:
    """Making one checks its units against the model's, which are None if it has no weights yet."""

    def __init__(self, options: Options, model: UnitTokenizer | None, device: torch.device) -> None:
        _require_possible(options, model)
        fitted = find_fitted(options.extractor)
        name, layer = options.extractor or released.EXTRACTOR, options.layer
        if fitted:
            if not fitted.extractor:
                raise FinetuneError(f"{fitted.folder} has only an aligner. Give it to --aligner.")
            if layer is not None or options.kmeans or options.fit_kmeans:
                raise FinetuneError(
                    f"{fitted.folder} settles the layer and the centroids. "
                    "Leave out --layer, --kmeans and --fit-kmeans."
                )
            name, layer = fitted.extractor, fitted.layer
        source = open_extractor(name)
        extractor = source.empty(layer)
        config = extractor.model.config
        if (
            options.layer not in (None, source.default_layer)
            and source.card
            and not (options.kmeans or options.fit_kmeans)
        ):
            raise FinetuneError(
                f"The centroids of {source.name} are for its layer {source.default_layer}. "
                "Leave out --layer, or add --kmeans or --fit-kmeans."
            )
        self.count, self._centroids = options.fit_kmeans or 0, torch.empty(0, device=device)
        if not options.fit_kmeans:
            path = options.kmeans or _centroids_of(source, fitted)
            self._centroids = kmeans.read_centroids(path, config.hidden_size).to(device)
            self.count = len(self._centroids)
            if model and self.count != model.num_units:
                raise FinetuneError(
                    f"{path} has {self.count} centroids, and the model has {model.num_units} "
                    "units. Give the --extractor and --kmeans that it was trained with."
                )
        state = source.fill(extractor).state_dict()
        # That weight is computed on loading, so its last bits may differ between machines.
        self._weights = fingerprint({key: t for key, t in state.items() if "pos_conv" not in key})
        self._extractor, self._max_seconds = (
            extractor.to(device),
            min(options.max_seconds, _LONGEST_SECONDS),
        )
        is_local = name not in released.CARDS and user_path(name).exists()
        self._origin = (
            str(user_path(name).absolute()) if is_local else name,
            config.num_hidden_layers,
        )

        is_usual = not model.unit_set if model else self.count == METAS_UNIT_COUNT
        self.is_named = bool(fitted.unit_set if fitted else options.fit_kmeans or not is_usual)
        if fitted and self.unit_set != fitted.unit_set:
            raise FinetuneError(
                f"{fitted.folder}: its centroids, or the weights of {name}, have changed since "
                "they were fitted. Restore them."
            )
        if model and self.unit_set != model.unit_set:
            raise FinetuneError(
                f"{options.extractor} gives other units than those that the model was trained on. "
                "Give --extractor as it was for that model's training data."
            )

    @property
    def recipe(self) -> Recipe:
        return Recipe(*self._origin, self._centroids)

    @property
    def unit_set(self) -> str:
        return f"{self.count}-{self._identity[:8]}" if self.is_named else ""

    @property
    def _identity(self) -> str:
        centroids = self._centroids.cpu().numpy().tobytes()
        return hashlib.sha256(self._weights.encode() + centroids).hexdigest()

    def fit(self, targets: Targets, journal: Journal) -> None:
        """On clips drawn at random, until there are enough frames."""
        wanted = max(_FEWEST_FRAMES_TO_FIT, _FRAMES_PER_CENTROID * self.count)
        sample: dict[tuple[object, ...], NDArray[Any]] = {}
        with progress_bar("Sampling features", None, "frame") as progress:
            frames = 0
            for index in np.random.default_rng(0).permutation(len(targets)):
                clip = targets[index].clip
                if clip and frames < wanted and (key := self._key(clip)) not in sample:
                    with suppress(UnusableAudioError):  # It is reported with the units.
                        sample[key] = journal.once(key, lambda: self._features(clip).cpu().numpy())  # noqa: B023
                        frames += len(sample[key])
                        progress.update(len(sample[key]))
        if frames < self.count:
            raise FinetuneError(
                f"--fit-kmeans is {self.count}, but the usable recordings have only {frames} "
                "frames of 20 ms. Lower it, or add recordings."
            )
        log.info("Fitting %d centroids to %d frames.", self.count, frames)
        centroids = journal.once(
            (self.count, *sample),
            lambda: kmeans.fit_centroids(np.concatenate(list(sample.values())), self.count),
        )
        self._centroids = torch.from_numpy(centroids).to(self._centroids.device)

    def with_units(self, targets: Targets, journal: Journal) -> Iterator[Target]:
        unit_set, identity = self.unit_set, self._identity
        with progress_bar("Extracting units", len(targets), "row", brief=False) as progress:
            for target in targets:
                if clip := target.clip:
                    key = self._key(clip)
                    compute = partial(self._units, clip, key, journal)
                    try:
                        units = journal.once((identity, *key), compute).tolist()
                        target = target._replace(units=units, unit_set=unit_set)
                    except UnusableAudioError as error:
                        remedy = " Or raise --max-seconds." * (error.kind == "too long")
                        target = target.failed(error.kind, f"{clip[0]} {error}{remedy}")
                yield target
                progress.update()

    def _units(self, clip: Clip, key: tuple[object, ...], journal: Journal) -> NDArray[np.int32]:
        stored = journal.recall(key)
        features = self._features(clip) if stored is None else torch.from_numpy(stored)
        nearest = kmeans.nearest_centroids(features.to(self._centroids.device), self._centroids)
        return nearest.int().cpu().numpy()

    def _features(self, clip: Clip) -> Tensor:
        features: Tensor = self._extractor(load_audio(clip[0], self._max_seconds, clip[1]))
        if not features.isfinite().all():
            raise FinetuneError(
                f"{self._origin[0]}: its output is not a number, so its weights are damaged. "
                "Use another copy."
            )
        return features

    def _key(self, clip: Clip) -> tuple[object, ...]:
        stamp = None
        with suppress(OSError):  # Decoding will report a file that has gone.
            status = clip[0].stat()
            stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return self._weights, self._max_seconds, str(clip[0].absolute()), tuple(clip[1]), stamp


def _require_possible(options: Options, model: UnitTokenizer | None) -> None:
    if model and options.fit_kmeans:
        raise FinetuneError(
            "A trained model knows only its own units, so --fit-kmeans needs --model nano or "
            "nano_v2. Leave it out, and give the model's --extractor if that is not Meta's."
        )
    if model and not model.are_metas and options.extractor is None:
        raise FinetuneError(
            f"The model has {model.num_units} units that are not Meta's. Give --extractor: the "
            ".units folder of its training data, or a card."
        )


def _centroids_of(source: ExtractorSource, fitted: Fitted | None) -> Path:
    if fitted:
        return fitted.folder / kmeans.FILE_IN_FOLDER
    if source.card and "kmeans" in source.card.fields:
        return source.card.file("kmeans")
    if source.card and (beside := Path(source.name).with_name(kmeans.FILE_IN_FOLDER)).is_file():
        return beside
    raise FinetuneError(
        f"{source.name} comes without centroids. Give --kmeans FILE, or, for a model from scratch, "
        "--fit-kmeans 100."
    )
