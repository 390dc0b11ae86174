"""The `evaluate` command."""

import math
from pathlib import Path

from speech_finetune.checkpoint.source import ModelSource
from speech_finetune.data.check import check_rows, require_mode
from speech_finetune.data.dataset import BatchDataset
from speech_finetune.data.manifest import read_manifest
from speech_finetune.data.sampler import BatchLimits, evaluation_draws
from speech_finetune.errors import FinetuneError
from speech_finetune.evaluation.hypotheses import check_destination, write_hypotheses
from speech_finetune.evaluation.inference import Inference, choose_device
from speech_finetune.evaluation.losses import LossTotals
from speech_finetune.evaluation.metrics import text_scores
from speech_finetune.modes import Mode
from speech_finetune.progress import progress_bar
from speech_finetune.reading import Reading
from speech_finetune.results import Scores


def score(
    source: ModelSource,
    manifest: Path,
    *,
    batch_size: int,
    beam_size: int,
    loss_only: bool,
    device: str,
    hypotheses_file: Path | None,
    mode: Mode | None = None,
    reading: Reading | None = None,
) -> Scores:
    chosen_device = choose_device(device)
    if hypotheses_file is not None:
        check_destination(hypotheses_file)
    if mode:
        require_mode(source.architecture, mode, source.name)
    with_units = mode.trains_units if mode else source.architecture.has_unit_loss
    listed = read_manifest(manifest, with_units=with_units, mode=mode, reading=reading)
    corpus = check_rows(listed, source.architecture, source.vocabulary, mode)
    corpus.report()
    examples, lengths = corpus.examples, corpus.examples.lengths
    model = Inference(
        source,
        chosen_device,
        with_speech=bool(corpus.clips),
        with_text=bool(corpus.texts),
        with_t2u=bool(lengths.units.any()),
    )

    dataset, totals = BatchDataset(examples), LossTotals()
    hypotheses = [""] * len(examples)
    with progress_bar("Evaluating", len(examples), "clip") as progress:
        for draw in evaluation_draws(lengths, BatchLimits(batch_size)):
            batch = dataset[draw]
            totals.add(batch, model.losses(batch))
            if not loss_only:
                languages = [examples[index].row.language for index in batch.draw.indices]
                names = [f"line {line}" for _, line in batch.places]
                sources = batch.features, batch.frames, batch.source_texts
                texts = model.translate(sources, languages, names, beam_size)
                for index, text in zip(batch.draw.indices, texts, strict=True):
                    hypotheses[index] = text
            progress.update(len(draw.indices))
    model.warn_of_cuts()

    text_loss, unit_loss = totals.means()
    if not math.isfinite((text_loss or 0) + (unit_loss or 0)):
        raise FinetuneError(
            f"{source.name}: the loss is not a number, so the weights are damaged. "
            "Use another copy."
        )
    rows = [example.row for example in examples]
    if hypotheses_file is not None:
        write_hypotheses(hypotheses_file, rows, hypotheses)
    references, languages = [row.text for row in rows], [row.language for row in rows]
    return Scores(
        examples=len(examples),
        skipped=len(corpus.skipped),
        text_loss=text_loss,
        unit_loss=unit_loss,
        **({} if loss_only else text_scores(references, hypotheses, languages)),
    )
