"""`tapgate check`."""

import sys
from collections import Counter
from collections.abc import Iterable

from tapgate.cli.terminal import counted, one_line, say
from tapgate.core.findings import Finding, tried
from tapgate.project.check import SourceCheck
from tapgate.project.project import find_project
from tapgate.project.source import Source

_MARKS = {"ok": "ok", "warning": "warning", "failed": "FAILED"}


def check_sources(name: str | None) -> int:
    project = find_project()
    sources = [project.source(name)] if name else list(project.all_sources().values())
    sys.dont_write_bytecode = True  # of the user's validators and routers
    found: dict[str, list[Finding]] = {}  # by where their SQL is to be run
    for source in sources:
        check = SourceCheck(source)
        destination = f"destination {source.destination_name}"
        found.setdefault(destination, []).extend(_show(f"{source.name}: {destination}", check.destination()))
        shown = _show(f"{source.name}: source", check.source())
        found[f"primary server of the source {source.name}"] = [one for one in shown if one.is_for_primary]
        found[f"source {source.name}"] = [one for one in shown if not one.is_for_primary]
        _show(f"{source.name}: settings", found.setdefault(source.name, [*check.settings(), *_schedules(source)]))
    counts = Counter(finding.status for findings in found.values() for finding in findings)
    warnings = counted(counts["warning"], "warning")
    say(f"{counts['ok']:,} ok, {warnings}, {counts['failed']:,} failed. Nothing was changed.")
    for place, findings in found.items():
        if statements := dict.fromkeys(sql.rstrip("; ") for finding in findings for sql in finding.sql):
            say(f"\n-- As an administrator, run this on the {place}:")
            say("\n".join(f"{statement};" for statement in statements))
    return int(bool(counts["failed"]))


def _show(heading: str, findings: Iterable[Finding]) -> list[Finding]:
    """Print each as it comes, so that it is plain what a slow server holds up."""
    say(heading)
    shown = []
    for finding in findings:
        shown.append(finding)
        say(f"  {_MARKS[finding.status]:<7}  {one_line(finding.subject)}")
        for line in finding.message.splitlines():
            say(f"{'':<13}{line}")
    say("")
    return shown


def _schedules(source: Source) -> Iterable[Finding]:
    def define() -> None:
        from tapgate.assets.schedule import source_schedule  # Dagster is slow to import

        source_schedule(source)

    return tried("the schedule", define) if source.options.schedule else ()
