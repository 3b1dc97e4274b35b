"""`tapgate load` and `target-tapgate`."""

import os
import sys
from pathlib import Path

from tapgate.cli.terminal import say, show_error, summary, watching
from tapgate.core.errors import ConfigError
from tapgate.destinations import open_destination
from tapgate.destinations.address import Address
from tapgate.pipeline.target import load_messages
from tapgate.project.target_config import target_for


def load_stdin(
    to: str | None, dataset: str | None, source: str | None, config_file: Path | None, is_complete: bool = False
) -> int:
    target = target_for(to, dataset, source, config_file)
    if sys.stdin is None or sys.stdin.isatty():
        raise ConfigError("Singer messages are read from stdin. Pipe a tap into this command, or add `< FILE`.")

    is_complete = is_complete or target.is_complete
    with watching("Loading") as observer:
        destination = open_destination(Address(target.to, target.dataset, Path.cwd(), observer))
        report = load_messages(
            sys.stdin.buffer, destination, target.source, target.settings, observer, _acknowledge, is_complete
        )
    say(summary(report, destination.label, destination.dataset, in_project=False), sys.stderr)
    if report.error:
        show_error(report.error)
    return report.error.exit_code if report.error else 0


def _acknowledge(state: str) -> None:
    try:
        sys.stdout.buffer.write(f"{state}\n".encode())
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # The destination holds the state too, so a reader that left is no reason to drop the load.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        say("Warning: stdout was closed, so states are no longer printed. They are still committed.", sys.stderr)
