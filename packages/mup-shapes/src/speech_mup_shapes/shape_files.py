"""Base-shape files, in the format that `mup` and NeMo share."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from speech_mup_shapes.errors import MupError
from speech_mup_shapes.files import read_yaml, replace_file

BaseShape = list[int | None]
"""For each axis: its size in the base model, or None if it does not grow with the width."""
BaseShapes = dict[str, BaseShape]

_HEADER = """\
# muP base shapes: each parameter, with an entry for each of its axes.
# A number is the base model's size of an axis that grows with the width,
# and null marks an axis that does not.
"""


def save_base_shapes(
    shapes: Mapping[str, Sequence[int | None]], path: str | os.PathLike[str]
) -> None:
    text = _HEADER + yaml.safe_dump({name: list(shape) for name, shape in shapes.items()})
    replace_file(Path(path), lambda file: file.write_text(text, encoding="utf-8", newline="\n"))


def load_base_shapes(path: str | os.PathLike[str]) -> BaseShapes:
    # Nodes know their lines, and composing them builds no object.
    root = read_yaml(Path(path), lambda text: yaml.compose(text, yaml.SafeLoader))
    if not (isinstance(root, yaml.MappingNode) and root.value):
        raise MupError(f"{path} lists no parameters. Make it with `speech-mup-shapes make`.")
    shapes: BaseShapes = {}
    for key, axes in root.value:
        place, name = f"{path}, line {key.start_mark.line + 1}", key.value
        if not (isinstance(name, str) and isinstance(axes, yaml.SequenceNode)):
            raise MupError(
                f"{place}: expected a parameter's name and a list of sizes. Is this a shape file?"
            )
        if name in shapes:
            raise MupError(f"{place}: {name} appears twice. Remove one.")
        shapes[name] = [_size(axis, name, path) for axis in axes.value]
    return shapes


def _size(axis: yaml.Node, name: str, path: object) -> int | None:
    text = axis.value if isinstance(axis, yaml.ScalarNode) else "a list"
    if text.lower() in ("null", "~", "", "none"):
        return None
    digits = text.removesuffix(".0")
    if not (digits.isdecimal() and len(digits) < 19 and int(digits)):
        raise MupError(
            f"{path}, line {axis.start_mark.line + 1}: an axis of {name} is {text!r:.40}. "
            "Make it a whole number above 0, or null."
        )
    return int(digits)
