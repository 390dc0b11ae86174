"""Dispatch and exit codes."""

import sys
import traceback
from collections.abc import Sequence

from speech_oomptimizer.cli import bins_command, profile_command
from speech_oomptimizer.cli.arguments import build_parser
from speech_oomptimizer.errors import ModelError, OomptimizerError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    command = profile_command if arguments.command == "profile" else bins_command
    try:
        command.run(arguments)
    except OomptimizerError as error:
        if isinstance(error, ModelError):
            traceback.print_exception(error.__cause__)
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
