"""The `stepwire` command."""

import sys


def main() -> None:
    from stepwire.errors import StepwireError
    from stepwire_temporal.cli.commands import commands
    from stepwire_temporal.cli.terminal import one_line

    try:
        commands(prog_name="stepwire")
    except StepwireError as error:
        sys.exit(f"Error: {one_line(str(error))}")
