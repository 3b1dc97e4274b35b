"""Bad records that fail a run at its end: more than `max_bad`, or nothing else to replace a table with."""

from collections.abc import Collection

from tapgate.core.errors import ContractError
from tapgate.pipeline.plan import RunPlan
from tapgate.pipeline.stream import StreamLoader


def failure_of(plan: RunPlan, loaders: Collection[StreamLoader], unreadable_lines: int) -> ContractError | None:
    """Return the run's error, and note each stream's part of it in its report."""
    causes = _past_max_bad(plan, loaders, unreadable_lines)
    step = "the source or raise `max_bad`" if causes else "the source or its settings"
    causes += _only_bad(loaders)
    if not causes:
        return None
    if plan.dry_run:
        return ContractError(f"{' '.join(causes)} A sync would fail. Mend {step}.")
    return ContractError(
        f"{' '.join(causes)} The good rows are loaded, but no table was swapped and no version activated. "
        f"See {plan.destination.dataset}._tapgate_bad_records, then mend {step}."
    )


def _past_max_bad(plan: RunPlan, loaders: Collection[StreamLoader], unreadable_lines: int) -> list[str]:
    causes = []
    for loader in loaders:
        report, read = loader.report, _read(loader)
        bad = sum(each.report.bad + each.sealed.kept_aside + each.sealed.trimmed for each in loader.family)
        if (limit := report.contract.max_bad) and limit.exceeded(bad, read):
            report.failure = f"Stream {loader.plan.id!r}: {bad:,} of {read:,} records are bad, past `max_bad: {limit}`."
            causes.append(report.failure)
    lines = unreadable_lines + sum(map(_read, loaders))
    if (limit := plan.settings.defaults.contract.max_bad) and limit.exceeded(unreadable_lines, lines):
        causes.append(f"{unreadable_lines:,} of {lines:,} lines are not messages, past `max_bad: {limit}`.")
    return causes


def _only_bad(loaders: Collection[StreamLoader]) -> list[str]:
    causes = []
    for loader in loaders:
        report, read = loader.report, _read(loader)
        removes = any(each.stored and each.stored.loaded and each.removes_rows for each in loader.family)
        kept_aside = sum(each.report.kept_aside + each.sealed.kept_aside for each in loader.family)
        if removes and read and kept_aside == read and not report.failure:
            report.failure = f"Stream {loader.plan.id!r}: all its records are bad ({read:,}), so its old rows stay."
            causes.append(report.failure)
    return causes


def _read(loader: StreamLoader) -> int:
    return sum(each.report.read + each.sealed.read for each in loader.family)
