"""A profile: each bucket's batch size, and what it was measured under."""

import json
import os
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any

from speech_oomptimizer import plot
from speech_oomptimizer.buckets import Bin, read_buckets
from speech_oomptimizer.errors import OomptimizerError, is_number, is_whole
from speech_oomptimizer.files import lines_of, write_whole

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Profile:
    """docs/formats.md describes each field. The first two are enough for a sampler."""

    bucket_duration_bins: list[Bin]
    bucket_batch_size: list[int]
    bucket_output_lengths: list[float] | None = None
    peak_bytes: list[int] | None = None
    budget_bytes: int | None = None
    probes: int = 0
    small_probes: int = 0
    device: str | None = None
    precision: str | None = None
    world_size: int = 1
    estimate: bool = False

    def __post_init__(self) -> None:
        buckets = read_buckets(self.bucket_duration_bins, ratio=1)
        if buckets != sorted(buckets):
            raise OomptimizerError(
                "bucket_duration_bins do not ascend. Sort them with their sizes."
            )
        object.__setattr__(self, "bucket_duration_bins", [bucket.bin for bucket in buckets])
        for name, is_valid, kind in (
            ("bucket_batch_size", is_whole, "whole numbers"),
            ("bucket_output_lengths", is_number, "numbers"),
            ("peak_bytes", is_whole, "whole numbers"),
        ):
            values = getattr(self, name)
            if values is None and name != "bucket_batch_size":
                continue
            is_list = isinstance(values, list | tuple) and len(values) == len(buckets)
            if not (is_list and all(is_valid(value) and value > 0 for value in values)):
                raise OomptimizerError(
                    f"{name} is {values!r:.60}. Make it {len(buckets)} {kind} above 0, one for "
                    "each bucket."
                )

    def bucket_of(self, length: float, output_length: float = 0) -> int | None:
        """The first bucket that was probed with at least these lengths, if there is one."""
        for index, one in enumerate(self.bucket_duration_bins):
            longest, longest_output = one if isinstance(one, list) else (one, output_length)
            if self.bucket_output_lengths:
                longest_output = self.bucket_output_lengths[index]
            if length <= longest and output_length <= longest_output:
                return index
        return None

    def __str__(self) -> str:
        """NeMo's two lines."""
        return "\n".join(
            f"\t{name}={json.dumps(getattr(self, name), separators=(',', ':'))}"
            for name in ("bucket_duration_bins", "bucket_batch_size")
        )

    def to_json(self) -> str:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in content.items())
        return "{\n" + ",\n".join(lines) + "\n}"

    def save(self, path: str | os.PathLike[str]) -> None:
        write_whole(Path(path), f"{self.to_json()}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Profile":
        try:
            content = json.loads("".join(lines_of(Path(path))), parse_float=_whole_if_it_is)
        except (ValueError, RecursionError) as error:
            raise OomptimizerError(
                f"{path}, line {getattr(error, 'lineno', 1)}: not valid JSON "
                f"({getattr(error, 'msg', error)}). Write it with `profile --output`."
            ) from error
        try:
            return cls(**_known_fields(content))
        except OomptimizerError as error:
            raise OomptimizerError(f"{path}: {error}") from error

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw a .png, .svg or .pdf. This needs the `plot` extra."""
        plot.draw(asdict(self), Path(path))


def _whole_if_it_is(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _known_fields(content: Any) -> dict[str, Any]:
    needed = [field.name for field in fields(Profile) if field.default is MISSING]
    if not isinstance(content, dict) or not all(name in content for name in needed):
        raise OomptimizerError(f"a profile needs {' and '.join(needed)}. Is this the right file?")
    if (version := content.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise OomptimizerError(
            f"format_version is {version!r:.60}, and this release reads {FORMAT_VERSION}. "
            "Upgrade speech-oomptimizer."
        )
    return {field.name: content[field.name] for field in fields(Profile) if field.name in content}
