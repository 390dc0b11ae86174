import unicodedata

import pytest
import sacrebleu

from speech_finetune.evaluation.metrics import text_scores

FRENCH = "Le train quitte le port à sept heures."


def test_canonically_equal_texts_are_equal():
    text = "Tiếng Việt rất đẹp và khó"
    scores = text_scores([unicodedata.normalize("NFD", text)], [text], ["vie"])
    assert [scores[name] for name in ("wer", "cer", "bleu", "chrf")] == [0, 0, 100, 100]


@pytest.mark.parametrize(
    "text",
    ["ང་ཚོ་སང་ཉིན་ཁྲོམ་ལ་འགྲོ", "今天的天氣很好", "我用iPhone打電話", "ພາສາລາວງາມຫຼາຍ", "ꆈꌠꁱꂷꉙꅇ"],
)
def test_bleu_counts_characters_in_a_script_without_spaces_whatever_the_tag(text):
    assert text_scores([text], [text], ["any"])["bleu"] == 100
    scores = text_scores([text], [text[:-1]], ["any"])
    assert scores["bleu"] == sacrebleu.corpus_bleu([text[:-1]], [[text]], tokenize="char").score
    assert "|tok:char|" in scores["bleu_signature"]


def test_bleu_counts_words_in_a_script_with_spaces_whatever_the_tag():
    scores = text_scores([FRENCH], [FRENCH[3:]], ["cmn"])
    assert scores["bleu"] == sacrebleu.corpus_bleu([FRENCH[3:]], [[FRENCH]]).score
    assert "|tok:13a|" in scores["bleu_signature"]
    mixed = text_scores([FRENCH, "今天的天氣很好"], [FRENCH, "今天的天氣"], ["fra", "cmn_tw"])
    assert "|tok:13a+char|" in mixed["bleu_signature"]


def test_normalized_rates_ignore_case_and_punctuation_but_not_marks():
    scores = text_scores(["¡Hola, Señor!", "…"], ["hola señor", ""], ["spa"] * 2)
    assert (scores["wer"], scores["normalized_wer"], scores["normalized_cer"]) == (100, 0, 0)
    scores = text_scores(["यह किताब है।"], ["यह कताब है"], ["hin"])
    assert scores["normalized_wer"] == pytest.approx(100 / 3)
    assert scores["normalized_cer"] == pytest.approx(100 / 11)
