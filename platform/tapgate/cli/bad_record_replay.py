"""`tapgate bad-records replay`."""

from collections.abc import Callable, Iterator

from tapgate.cli.bad_record_scope import BadRecordScope
from tapgate.cli.progress import watching
from tapgate.cli.start_up import importing
from tapgate.cli.summary import violations
from tapgate.cli.text import counted, one_line, paragraphs, say, section, table
from tapgate.core.report import ReplayReport, StreamReplay
from tapgate.pipeline.plan import RunPlan
from tapgate.pipeline.replay import replay
from tapgate.project.config.options import parse_run_contract
from tapgate.project.project import Project

# Heading, count, and whether the column is shown when all its counts are zero.
_COUNTS: list[tuple[str, Callable[[StreamReplay], int], bool]] = [
    ("tried", lambda stream: stream.tried, True),
    ("replayed", lambda stream: stream.replayed, True),
    ("trimmed", lambda stream: stream.trimmed, False),
    ("superseded", lambda stream: stream.superseded, False),
    ("refused", lambda stream: stream.refused, True),
    ("left", lambda stream: stream.left.total(), False),
]


def replay_bad_records(scope: BadRecordScope, contract: str, dry_run: bool) -> None:
    overrides = parse_run_contract([contract], "--contract")
    if isinstance(scope.origin, Project) and not dry_run:
        report = _recorded(scope.origin, scope, contract)
    else:
        with watching(f"Replaying {scope.name}") as observer:
            if isinstance(scope.origin, Project):
                source = scope.origin.source(scope.name)
                report = source.replay(scope.destination, observer, scope.which, overrides, dry_run)
            else:
                plan = RunPlan(scope.name, scope.destination, scope.origin, observer)
                report = replay(plan, scope.which, dry_run)
    say(_summary(report, scope, dry_run))


def _recorded(project: Project, scope: BadRecordScope, contract: str) -> ReplayReport:
    """Replay as a run of the source's job, so that the UI shows the changed tables and their checks."""
    with importing():
        from tapgate.assets.replay import replay_command
        from tapgate.cli.recorded import JobRequest, execute, open_instance

    reports: list[ReplayReport] = []
    job, config = replay_command(project.source(scope.name), scope.which, contract, reports.append)
    with open_instance(project) as instance:
        run_outcome = execute(instance, JobRequest(f"Replaying {scope.name}", job, config))
    if run_outcome.error:
        raise run_outcome.error
    return reports[0]


def _summary(report: ReplayReport, scope: BadRecordScope, dry_run: bool) -> str:
    destination, streams = scope.destination, report.streams
    counts = []
    if streams:
        counts = _counts(streams)
    elif not report.unreadable_lines:
        counts = ["No kept bad record matches."]
    sections = [
        [one_line(f"{report.source} -> {destination.label}, dataset {destination.dataset}")],
        counts,
        section("Schema changes", [f"{name}: {change}" for name in streams for change in streams[name].report.changes]),
        violations([stream.report for stream in streams.values()]),
        section(
            "Cannot be replayed",
            [f"{name}: {count:,}, {cause}" for name in streams for cause, count in streams[name].left.items()],
        ),
        list(_outcome(report, dry_run)),
    ]
    return paragraphs(sections)


def _counts(streams: dict[str, StreamReplay]) -> list[str]:
    shown = [(heading, count) for heading, count, always in _COUNTS if always or any(map(count, streams.values()))]
    rows = [[name, *(f"{count(stream):,}" for _, count in shown)] for name, stream in streams.items()]
    return table([["stream", *(heading for heading, _ in shown)], *rows])


def _outcome(report: ReplayReport, dry_run: bool) -> Iterator[str]:
    if report.unreadable_lines:
        yield f"{counted(report.unreadable_lines, 'line')} of no stream cannot be replayed."
    if dry_run:
        yield "This was a dry run: nothing was committed."
    elif kept := report.unreadable_lines + sum(
        stream.tried - stream.replayed - stream.superseded for stream in report.streams.values()
    ):
        yield f"{counted(kept, 'bad record')} still kept. `tapgate bad-records list` shows why."
