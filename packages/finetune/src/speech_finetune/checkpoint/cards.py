"""Asset cards in Meta's layout, the three released models among them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from speech_finetune.checkpoint.download import locate
from speech_finetune.checkpoint.meta import read_meta_weights
from speech_finetune.checkpoint.released import CARDS
from speech_finetune.checkpoint.source import ModelSource, Weights
from speech_finetune.checkpoint.tokenizers import read_tokenizer
from speech_finetune.errors import FinetuneError, suggestion
from speech_finetune.files import read_yaml, user_path
from speech_finetune.model.architecture import LARGE, MEDIUM, V2_LARGE, Architecture
from speech_finetune.vocab.chars import CharTokenizer
from speech_finetune.vocab.text import TextTokenizer
from speech_finetune.vocab.units import UnitTokenizer
from speech_finetune.vocab.vocabulary import Vocabulary

T = TypeVar("T")

CARD_IN_FOLDER = "card.yaml"
ARCHITECTURES = {"medium": MEDIUM, "base": LARGE, "base_v2": V2_LARGE}

_DURATION = "t2u_config.nar_decoder_frontend_config.duration_predictor_config"
_NAR = "t2u_config.nar_decoder_config"
# Each key of `model_config`, with the fields of `Architecture` that it sets.
OVERRIDES = {
    "model_dim": "model_dim",
    "use_text_encoder": "has_text_encoder",
    "num_adaptor_layers": "adaptor_layers",
    "adaptor_kernel_size": "adaptor_kernel_size",
    "adaptor_stride": "adaptor_stride",
    "adaptor_dropout_p": "adaptor_dropout",
    "w2v2_encoder_config.model_dim": "model_dim",
    "w2v2_encoder_config.max_seq_len": "speech_max_seq_len",
    "w2v2_encoder_config.num_encoder_layers": "speech_layers",
    "w2v2_encoder_config.num_encoder_attn_heads": "speech_heads",
    "w2v2_encoder_config.ffn_inner_dim": "speech_ffn_dim",
    "w2v2_encoder_config.depthwise_conv_kernel_size": "speech_conv_kernel_size",
    "w2v2_encoder_config.dropout_p": "speech_dropout",
    "mt_model_config.model_dim": "model_dim",
    "mt_model_config.max_seq_len": "text_max_seq_len",
    "mt_model_config.vocab_info.size": "text_vocab_size",
    "mt_model_config.num_encoder_layers": "text_encoder_layers",
    "mt_model_config.num_decoder_layers": "text_decoder_layers",
    "mt_model_config.num_encoder_attn_heads": "text_encoder_heads",
    "mt_model_config.num_decoder_attn_heads": "text_decoder_heads",
    "mt_model_config.ffn_inner_dim": "text_encoder_ffn_dim text_decoder_ffn_dim",
    "mt_model_config.dropout_p": "text_dropout",
    "t2u_config.model_dim": "model_dim",
    "t2u_config.unit_max_seq_len": "unit_max_seq_len",
    "t2u_config.target_vocab_info.size": "unit_vocab_size",
    "t2u_config.num_encoder_layers": "t2u_encoder_layers",
    "t2u_config.num_decoder_layers": "t2u_decoder_layers",
    "t2u_config.num_encoder_attn_heads": "t2u_encoder_heads",
    "t2u_config.num_decoder_attn_heads": "t2u_decoder_heads",
    "t2u_config.ffn_inner_dim": "t2u_encoder_ffn_dim t2u_decoder_ffn_dim",
    "t2u_config.dropout_p": "t2u_dropout",
    f"{_DURATION}.var_pred_hidden_dim": "duration_hidden_dim",
    f"{_DURATION}.var_pred_kernel_size": "duration_kernel_size",
    f"{_DURATION}.var_pred_dropout": "duration_dropout",
    f"{_NAR}.model_name_or_card": "",  # Where Meta finds the tokenizers: this same card.
    f"{_NAR}.char_vocabulary_size": "char_vocab_size",
    f"{_NAR}.char_max_seq_len": "char_max_seq_len",
    f"{_NAR}.conv1d_kernel_size": "t2u_conv_kernel_size",
    f"{_NAR}.conv1d_inner_dim": "t2u_conv_dim",
    f"{_NAR}.conv1d_dropout_p": "t2u_conv_dropout",
}


def open_card(name: str) -> ModelSource:
    """Open a built-in card by its name, or a YAML file by its path."""
    card = _Card(name)
    folder = Path(name).parent
    architecture = card.architecture()
    languages = card.languages("langs")
    checkpoint = card.get("checkpoint", str)
    text = read_tokenizer(
        locate(card.get("tokenizer", str), folder),
        lambda model: TextTokenizer.with_languages(model, languages),
    )
    units = chars = None
    if architecture.has_t2u:
        units = UnitTokenizer.with_languages(
            card.get("num_units", int), card.languages("unit_langs")
        )
        if architecture.version == "v2":
            path = locate(card.get("char_tokenizer", str), folder)
            chars = read_tokenizer(path, CharTokenizer.from_sentencepiece)

    def read_weights() -> Weights:
        return read_meta_weights(locate(checkpoint, folder), architecture, chars)

    return ModelSource(name, architecture, Vocabulary(text, units, chars), read_weights)


def card_architecture(name: str) -> Architecture:
    return _Card(name).architecture()


def registered_card(name: str) -> str | None:
    """The file of a card that the user has put where fairseq2 0.2 looks for them."""
    config = user_path(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    folders = (
        os.environ.get("FAIRSEQ2_USER_ASSET_DIR") or config / "fairseq2/assets",
        os.environ.get("FAIRSEQ2_ASSET_DIR") or "/etc/fairseq2/assets",
    )
    for path in (path for folder in folders for path in sorted(Path(folder).rglob("*.y*ml"))):
        with suppress(FinetuneError):  # Not every file there need be a card that we can read.
            if name not in CARDS and read_yaml(path).get("name") == name:
                return str(path)
    return None


class _Card:
    def __init__(self, name: str) -> None:
        self.name = name
        self.fields = _with_bases(name, ())

    def get(self, field: str, kind: type[T]) -> T:
        value = self.fields.get(field)
        if type(value) is not kind:
            found = "is missing" if value is None else f"is {value!r}"
            raise FinetuneError(
                f"{self.name}: '{field}' {found}. A model card needs it, as a {kind.__name__}."
            )
        return value

    def languages(self, field: str) -> list[str]:
        languages = self.get(field, list)
        for language in languages:
            if not isinstance(language, str) or languages.count(language) > 1:
                raise FinetuneError(
                    f"{self.name}: '{field}' has the entry {language!r}. List each language "
                    "once, and put codes such as 'no' in quotes."
                )
        return languages

    def architecture(self) -> Architecture:
        base = self.get("model_arch", str)
        if base not in ARCHITECTURES:
            raise FinetuneError(
                f"{self.name}: model_arch '{base}' is not a SeamlessM4T architecture. "
                f"Use one of: {', '.join(ARCHITECTURES)}."
            )
        changes: dict[str, Any] = {}
        overrides = self.get("model_config", dict) if self.fields.get("model_config") else {}
        for key, value in _flatten(overrides):
            if key == "t2u_config" and value is None:
                changes["has_t2u"] = False
                continue
            if key not in OVERRIDES:
                raise FinetuneError(
                    f"{self.name}: model_config has '{key}', which cannot be changed here. "
                    f"Remove it.{suggestion(key, OVERRIDES)}"
                )
            for field in OVERRIDES[key].split():
                if changes.setdefault(field, value) != value:
                    raise FinetuneError(
                        f"{self.name}: '{key}' is {value}, but another part has "
                        f"{changes[field]}. Give every part the same {field}."
                    )
        try:
            architecture = replace(ARCHITECTURES[base], **changes)
        except ValueError as error:
            raise FinetuneError(f"{self.name}: {error}. Correct model_config.") from error
        return replace(architecture, adaptor_projection_dim=4 * architecture.model_dim)


def _with_bases(name: str, heirs: tuple[str, ...]) -> dict[str, Any]:
    """Read a card. Its `base` is a built-in card, or a YAML file in the same folder."""
    fields = CARDS[name] if name in CARDS else read_yaml(Path(name))
    base = fields.get("base")
    if base is None:
        return fields
    sibling = Path(name).parent / f"{base}.yaml"
    if name not in CARDS and sibling.is_file() and str(sibling) not in (*heirs, name):
        return _with_bases(str(sibling), (*heirs, name)) | fields
    if str(base) in CARDS:
        return _with_bases(str(base), ()) | fields
    raise FinetuneError(
        f"{name}: its base card '{base}' was not found, or is based on this one. "
        f"Put it at {sibling}, or use one of: {', '.join(CARDS)}."
    )


def _flatten(mapping: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
