"""`SOURCE[/STREAM]` arguments."""

from collections.abc import Iterable

from tapgate.project.project import Project


def streams_by_source(project: Project, targets: Iterable[str]) -> dict[str, list[str] | None]:
    """None stands for every stream. No targets stand for every source."""
    wanted: dict[str, list[str] | None] = {}
    for target in targets:
        name, _, stream = target.partition("/")
        so_far = wanted.get(project.source(name).name, [])
        wanted[name] = [*so_far, stream] if stream and so_far is not None else None
    return wanted or dict.fromkeys(project.all_sources())
