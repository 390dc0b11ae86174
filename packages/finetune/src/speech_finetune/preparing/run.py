"""`prepare`, from start to end."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from speech_finetune.checkpoint import scratch
from speech_finetune.checkpoint.store import open_model
from speech_finetune.data.check import NO_T2U
from speech_finetune.data.corpus import by_kind
from speech_finetune.data.example import Remark
from speech_finetune.errors import FinetuneError
from speech_finetune.evaluation.inference import choose_device
from speech_finetune.files import require_writable, write_json_lines
from speech_finetune.preparing.alignment import fitted_aligner, open_aligner, with_durations
from speech_finetune.preparing.extraction import Extraction
from speech_finetune.preparing.fitted import CONFIG, write_fitted
from speech_finetune.preparing.journal import open_journal
from speech_finetune.preparing.options import Options
from speech_finetune.preparing.targets import Target, Targets, read_targets
from speech_finetune.reading import Reading
from speech_finetune.results import Prepared
from speech_finetune.speech.small_aligner import SmallAligner
from speech_finetune.vocab.languages import find_language
from speech_finetune.vocab.units import UnitTokenizer, count_of, without_repeats

log = logging.getLogger(__name__)


def prepare(model: str, data: Path, out: Path, reading: Reading, options: Options) -> Prepared:
    device = choose_device(options.device)
    source = None if model in scratch.ARCHITECTURES else open_model(model)
    architecture = source.architecture if source else scratch.ARCHITECTURES[model]
    units, tokenizer = (source.vocabulary.units, source.vocabulary.text) if source else (None, None)
    if not architecture.has_t2u:
        raise FinetuneError(f"{model}: {NO_T2U}")
    needs_durations = architecture.version == "v2"
    if options.aligner and not needs_durations:
        raise FinetuneError(
            f"{model} is a v1 model, which needs no durations. Leave out --aligner."
        )
    manifest, targets, remarks = read_targets(data, reading, out.absolute().parent)
    _require_free(out, manifest, options)
    if units:
        targets = _collected(_if_spoken(target, units) for target in targets)
        _require_some(manifest, targets)

    extraction = Extraction(options, units, device) if any(one.clip for one in targets) else None
    if extraction:
        unit_set, count = extraction.unit_set, extraction.count
    else:
        log.info("%s: the rows have units, and no target recordings to make others from.", manifest)
        unit_set = units.unit_set if units else next(one.unit_set for one in targets if one.units)
        count = units.num_units if units else count_of(unit_set)
    aligner = open_aligner(options, count, unit_set, device) if needs_durations else None
    fits_aligner = needs_durations and aligner is None
    fits_units = bool(extraction and options.fit_kmeans)
    folder, journal_file = out.with_suffix(".units"), out.with_name(f"{out.name}.progress")
    is_resumed = journal_file.exists()
    is_replaceable = (folder / CONFIG).is_file() and (options.overwrite or is_resumed)
    if (fits_aligner or fits_units) and os.path.lexists(folder) and not is_replaceable:
        raise FinetuneError(f"{folder} exists, and would be replaced. Choose another --out.")
    if is_resumed:
        log.info("Going on with the results in %s.", journal_file)

    out.parent.mkdir(parents=True, exist_ok=True)
    with open_journal(journal_file) as journal:
        if extraction:
            if fits_units:
                extraction.fit(targets, journal)
            targets, unit_set = (
                _collected(extraction.with_units(targets, journal)),
                extraction.unit_set,
            )
        merges = not (needs_durations or options.keep_repeats)
        accepted = (unit_set,) if extraction else (unit_set, "")
        most = architecture.unit_max_seq_len - 2
        targets = _collected(_settled(one, accepted, count, most, merges=merges) for one in targets)
        if fits_aligner:
            aligner = fitted_aligner(targets, tokenizer, count, journal)
        if needs_durations:
            targets = _collected(with_durations(targets, tokenizer, aligner, journal))
        _require_some(manifest, targets)
        if fits_aligner or fits_units:
            small = aligner if isinstance(aligner, SmallAligner) else None
            write_fitted(folder, unit_set, extraction.recipe if extraction else None, small)
        write_json_lines(out, (target.as_record() for target in targets))

    remarks += _remarks(manifest, targets)
    if remarks:
        log.warning(
            "%s: %d row(s) cannot teach speech.%s", manifest, len(remarks), by_kind(remarks)
        )
    return Prepared(
        manifest=out,
        rows=len(targets),
        with_units=sum(bool(one.units) for one in targets),
        with_durations=sum(bool(one.durations) for one in targets) if needs_durations else None,
        problems=[remark.as_problem(is_usable=False) for remark in remarks],
        fitted=folder if fits_aligner or fits_units else None,
    )


def _require_free(out: Path, manifest: Path, options: Options) -> None:
    if out.exists() and out.samefile(manifest):
        raise FinetuneError(f"{out} is the input, which is never changed. Choose another --out.")
    if out.suffix.lower() not in (".jsonl", ".json") or out.is_dir():
        raise FinetuneError(f"--out is {out}. Name a file that ends in .jsonl: it gets JSON lines.")
    if out.exists() and not options.overwrite:
        raise FinetuneError(f"{out} exists. Choose another --out, or add --overwrite.")
    require_writable(out)


def _if_spoken(target: Target, units: UnitTokenizer) -> Target:
    if find_language(target.language, units.language_ids):
        return target
    explanation = (
        f"the model cannot speak '{target.language}', only {', '.join(units.language_ids)}."
    )
    return target._replace(clip=None, fault=("text-only language", explanation))


def _settled(
    target: Target, unit_sets: tuple[str, ...], count: int, most: int, *, merges: bool
) -> Target:
    """v1 learns units without their repeats, since its vocoder gives them their lengths."""
    if not target.units or target.fault:
        return target
    if target.unit_set not in unit_sets or not 0 <= min(target.units) <= max(target.units) < count:
        explanation = "its units are from another extractor. Add the target's recording."
        return target.failed("other units", explanation)
    units = without_repeats(target.units) if merges else target.units
    if len(units) > most:
        explanation = f"there are {len(units)} units, and the limit is {most}. Split the row."
        return target.failed("too many units", explanation)
    return target._replace(units=units)


def _collected(targets: Iterable[Target]) -> Targets:
    spool = Targets()
    for target in targets:
        spool.append(target)
    return spool


def _remarks(manifest: Path, targets: Targets) -> list[Remark]:
    return [Remark(manifest, target.line, *target.fault) for target in targets if target.fault]


def _require_some(manifest: Path, targets: Targets) -> None:
    if all(target.fault for target in targets):
        raise FinetuneError(
            f"{manifest}: no row can teach speech.{by_kind(_remarks(manifest, targets))}"
        )
