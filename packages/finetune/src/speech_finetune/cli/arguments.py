"""The flags."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version

from speech_finetune.api import BATCH_SIZE, BEAM_SIZE
from speech_finetune.files import user_path
from speech_finetune.modes import Mode

_MODEL_HELP = (
    "seamlessM4T_medium, seamlessM4T_large, seamlessM4T_v2_large, a card YAML, "
    "a transformers folder or hub id, or a run's --out folder"
)
_SETTINGS_HELP = (
    "settings, which win over --config: optim.lr, optim.warmup_steps, data.batch_size, seed, "
    "eval_steps, patience, model.freeze, trainer.max_epochs (or any other argument of "
    "Lightning's Trainer) and more; a run's config.yaml shows them all"
)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    # An abbreviation that works today would break when a later release adds a flag.
    parser = argparse.ArgumentParser(
        prog="speech-finetune",
        description="Fine-tune SeamlessM4T on your own recordings.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("speech-finetune"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {}
    for name, summary, add_flags in (
        ("train", "Train a model, and keep the best.", _train_flags),
        ("evaluate", "Score a model: losses, WER, CER, BLEU and chrF++.", _evaluate_flags),
        ("translate", "Print one line of text for each recording.", _translate_flags),
        ("plan", "Estimate which recipes fit on a GPU, with no download.", _plan_flags),
        ("demo", "Train a tiny model on built-in speech, with no download.", _demo_flags),
    ):
        commands[name] = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        add_flags(commands[name])

    # argparse takes positional arguments from only one place among the flags.
    arguments, rest = parser.parse_known_args(argv)
    positional = {"train": "overrides", "translate": "audio"}.get(arguments.command)
    if rest and (positional is None or any(word.startswith("-") for word in rest)):
        hint = " Settings are written as key=value." if arguments.command == "train" else ""
        commands[arguments.command].error(f"unrecognized arguments: {' '.join(rest)}.{hint}")
    if positional:
        setattr(arguments, positional, [*getattr(arguments, positional), *rest])
    return arguments


def _model_flags(parser: argparse.ArgumentParser, more_help: str = "") -> None:
    parser.add_argument("--model", required=True, metavar="M", help=_MODEL_HELP + more_help)
    parser.add_argument(
        "--weights", metavar="FILE", help="a file saved by m4t_finetune, to lay over the model"
    )


def _decoding_flags(parser: argparse.ArgumentParser) -> None:
    for flag, default, meaning in (
        ("--batch-size", BATCH_SIZE, "clips at once; the results do not depend on it"),
        ("--beam-size", BEAM_SIZE, "1 is greedy"),
    ):
        parser.add_argument(
            flag, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    parser.add_argument("--device", default="auto", help="auto (default), cpu or cuda:N")


def _mode_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mode",
        type=str.upper,
        choices=[mode.value for mode in Mode],
        metavar="MODE",
        help="SPEECH_TO_TEXT (default), TEXT_TO_SPEECH or SPEECH_TO_SPEECH",
    )


def _train_flags(parser: argparse.ArgumentParser) -> None:
    _model_flags(parser, "; or nano or nano_v2, which are small and start from scratch")
    parser.add_argument("--train", required=True, metavar="FILE", help="the manifest to learn")
    parser.add_argument(
        "--eval", required=True, metavar="FILE", help="the manifest that picks the best model"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the results")
    _mode_flag(parser)
    parser.add_argument(
        "--config", metavar="YAML", help="a file of settings, or 16gb, 24gb or 80gb for such a GPU"
    )
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="continue the run in DIR, if any")
    existing.add_argument("--overwrite", action="store_true", help="replace the run in DIR, if any")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help=_SETTINGS_HELP)


def _evaluate_flags(parser: argparse.ArgumentParser) -> None:
    _model_flags(parser)
    parser.add_argument("--data", required=True, metavar="FILE", help="the manifest to score")
    _decoding_flags(parser)
    parser.add_argument("--loss-only", action="store_true", help="do not decode")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--hypotheses", metavar="FILE", help="write the translations as JSON lines")


def _translate_flags(parser: argparse.ArgumentParser) -> None:
    _model_flags(parser)
    parser.add_argument("--tgt-lang", required=True, metavar="L", help="a code such as eng or spa")
    _decoding_flags(parser)
    parser.add_argument("audio", nargs="+", metavar="AUDIO", help="WAV, FLAC, MP3 or Ogg files")


def _plan_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="M", help=_MODEL_HELP)
    parser.add_argument("--memory", required=True, metavar="SIZE", help="the GPU's, such as 16GiB")
    _mode_flag(parser)
    parser.add_argument(
        "--seconds", type=float, default=14.0, metavar="S", help="each clip's length (default: 14)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _demo_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=user_path, metavar="DIR", help="default: demo-run, or demo-run-2, and so on"
    )
