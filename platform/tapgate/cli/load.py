"""`tapgate load` and `target-tapgate`."""

import os
import sys
from pathlib import Path

from tapgate.cli.progress import watching
from tapgate.cli.summary import summary
from tapgate.cli.text import say, show_error
from tapgate.destinations import open_destination
from tapgate.loading.target import load_messages
from tapgate.model.errors import ConfigError
from tapgate.model.settings import LoadSettings


def load_stdin(to: str | None, dataset: str | None, source: str | None, config_file: Path | None) -> int:
    settings = LoadSettings()
    if config_file:
        from tapgate.project.target_config import read_target_config

        config = read_target_config(config_file, to, dataset, source)
        to, dataset, source, settings = config.to, config.dataset, config.source, config.settings
    if not to:
        raise ConfigError("No destination. Give --to, or `to` in the config file, such as duckdb:///warehouse.duckdb.")
    if not dataset:
        raise ConfigError("No dataset. Give --dataset, or `dataset` in the config file: the schema to load into.")
    if sys.stdin is None or sys.stdin.isatty():
        raise ConfigError("Singer messages are read from stdin. Pipe a tap into this command, or add `< FILE`.")

    with watching("Loading") as observer:
        destination = open_destination(to, dataset, Path.cwd(), observer)
        report = load_messages(sys.stdin.buffer, destination, source or dataset, settings, observer, _acknowledge)
    say(summary(report, destination.label, destination.dataset), sys.stderr)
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
