"""What `check` prints."""

from collections.abc import Iterator

from speech_finetune.errors import abridged
from speech_finetune.results import DataReport

_BAR_WIDTH = 40


def report_lines(report: DataReport) -> Iterator[str]:
    for problem in report.problems:
        line = f"{problem.file}, line {problem.line}: {problem.kind}: {problem.message}"
        # A file's text must not be able to steer the terminal.
        yield "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
    if report.problems:
        yield ""
    usable = f"{report.examples} usable rows, {report.seconds / 60:.1f} minutes"
    yield f"{usable}, {len(report.problems) or 'no'} problem(s)."
    if report.lengths:
        yield "\nHours by target language:"
        yield from (
            f"  {code:<10}{hours:>9.3f}" for code, hours in report.hours_by_language.items()
        )
        yield "\nClips by length:"
    for bound, count in report.lengths.items():
        bar = "#" * -(-_BAR_WIDTH * count // max(report.lengths.values()))
        yield f"  to {bound:>2} s {count:>9}  {bar}".rstrip()
    if counts := [f"{one!r} ({count})" for one, count in report.unknown_characters.items()]:
        yield f"\nCharacters that the tokenizer lacks: {abridged(counts, 100)}"
