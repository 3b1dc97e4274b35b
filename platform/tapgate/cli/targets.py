"""The sources that a command is given, as `SOURCE[/STREAM]`."""

from collections.abc import Callable, Iterable

from tapgate.cli.terminal import say, show_error
from tapgate.core.errors import TapgateError
from tapgate.project.project import Project


def streams_by_source(project: Project, targets: Iterable[str]) -> dict[str, list[str] | None]:
    """Group the targets by source. None stands for every stream, and no targets stand for every source."""
    wanted: dict[str, list[str] | None] = {}
    for target in targets:
        name, _, stream = target.partition("/")
        so_far = wanted.get(project.source(name).name, [])
        wanted[name] = [*so_far, stream] if stream and so_far is not None else None
    return wanted or dict.fromkeys(project.all_sources())


def run_each(runs: Iterable[Callable[[], None]]) -> int:
    """Run every source, also after one has failed, and return the highest exit code."""
    worst = 0
    for number, run in enumerate(runs):
        if number:
            say("")
        try:
            run()
        except TapgateError as error:
            show_error(error)
            worst = max(worst, error.exit_code)
    return worst
