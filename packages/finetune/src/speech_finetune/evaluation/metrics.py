"""Scores, each from 0 to 100 (error rates can pass 100)."""

from collections.abc import Sequence

import jiwer
from sacrebleu.metrics import BLEU, CHRF  # type: ignore[attr-defined]

from speech_finetune.vocab.units import without_repeats

# Written without spaces between words, so BLEU counts their characters.
_UNSPACED_LANGUAGES = frozenset({"cmn", "cmn_Hant", "yue", "jpn", "tha", "lao", "mya", "khm"})


def text_scores(
    references: Sequence[str], hypotheses: Sequence[str], languages: Sequence[str]
) -> dict[str, float]:
    """Compare the texts as they are: case and punctuation count."""

    def for_bleu(texts: Sequence[str]) -> list[str]:
        return [
            " ".join(text) if language in _UNSPACED_LANGUAGES else text
            for text, language in zip(texts, languages, strict=True)
        ]

    bleu = BLEU(force=True).corpus_score(for_bleu(hypotheses), [for_bleu(references)])
    return {
        "wer": 100.0 * jiwer.wer(list(references), list(hypotheses)),
        "cer": 100.0 * jiwer.cer(list(references), list(hypotheses)),
        "bleu": min(100.0, bleu.score),  # Rounding lifts a perfect score just past 100.
        "chrf": CHRF(word_order=2).corpus_score(hypotheses, [references]).score,
    }


def unit_error_rate(
    references: Sequence[Sequence[int]], hypotheses: Sequence[Sequence[int]]
) -> float:
    """Without repeats, so that it tells what is said, not how fast, and v1 compares with v2."""

    def as_words(sequences: Sequence[Sequence[int]]) -> list[str]:
        return [" ".join(map(str, without_repeats(units))) for units in sequences]

    return 100.0 * jiwer.wer(as_words(references), as_words(hypotheses))
