"""Streams that fail: by a contract's stop, by too many bad records, or together with another."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, runtime_checkable

from tapgate.core.bad_records import BadRecord
from tapgate.core.errors import ContractError, DestinationError, SourceError, TapgateError
from tapgate.core.stored import Table, as_stored
from tapgate.pipeline.plan import RunPlan
from tapgate.pipeline.stream import Status, StreamLoader


def failed(streams: Iterable[StreamLoader]) -> list[StreamLoader]:
    return [stream for stream in streams if stream.status is Status.FAILED]


def stop_error(record: BadRecord) -> ContractError:
    cause = record.violations[0]
    return ContractError(f"Stream {record.stream!r} broke `{cause.reason}: {cause.mode}`: {cause}.")


def combined(errors: Sequence[TapgateError], note: str | None) -> TapgateError | None:
    """Give the run's one error, which has the lowest of their exit codes."""
    if not errors:
        return None
    lines = dict.fromkeys([*map(str, errors), *filter(None, [note])])
    return type(min(errors, key=lambda error: error.exit_code))("\n".join(lines))


@runtime_checkable
class _Refusing(Protocol):
    def check_widening(self, before: Table, after: Table) -> None: ...

    def check_history(self, table: Table) -> None: ...


def refused_writes(plan: RunPlan, streams: Iterable[StreamLoader]) -> Iterator[tuple[StreamLoader, TapgateError]]:
    """Yield the streams whose wider columns, or whose history, would have the destination refuse the commit of all."""
    if plan.dry_run or not isinstance(plan.destination, _Refusing):
        return
    for stream in (stream for stream in streams if stream.status is Status.READING):
        try:
            for loader in stream.loaders:
                stored, table = loader.stored, loader.shape.table
                if loader.routed:
                    stored, table = loader.routed.stored, as_stored(table, {})
                if stored and not loader.context.rebuild and stored.row != table.row:
                    plan.destination.check_widening(stored, table)
                has_work = loader.sealed.read or loader.open.read or loader.sealed.dropped or stream.is_held
                if stored and loader.keeps_history and has_work and not loader.has_committed:
                    plan.destination.check_history(stored)
        except DestinationError as error:
            yield stream, DestinationError(f"Stream {stream.id!r}: {error}")


def fail_rebuilds_together(
    streams: Sequence[StreamLoader], fail: Callable[[StreamLoader, TapgateError], object]
) -> None:
    """A routed table is rebuilt with all its streams or not at all."""
    waiting = failed(streams)
    for stream in waiting:
        rebuilt = {loader.routed for loader in stream.loaders if loader.routed and loader.routed.rebuild}
        for other in streams:
            shared = [loader.shape.table.name for loader in other.loaders if loader.routed in rebuilt]
            if shared and other.status is Status.READING:
                cause = f"Stream {other.id!r} is not refreshed, as it shares the table {shared[0]} with {stream.id!r}."
                fail(other, type(stream.error or SourceError())(cause))
                waiting.append(other)


def judge_bad_records(
    plan: RunPlan, streams: Sequence[StreamLoader], unreadable_lines: int, dismissed: Callable[[StreamLoader], int]
) -> ContractError | None:
    """End each stream as done, or as having too many bad records. Return the run's error for the latter."""
    past_limit = [cause for stream in streams if (cause := _past_max_bad(stream, dismissed))]
    lines, limit = unreadable_lines + sum(map(_read, streams)), plan.settings.defaults.contract.max_bad
    fails_all = bool(limit and limit.exceeded(unreadable_lines, lines))  # such a line may be any stream's
    if fails_all:
        past_limit.append(f"{unreadable_lines:,} of {lines:,} lines are not messages, past `max_bad: {limit}`.")
    causes = past_limit + [cause for stream in streams if (cause := _only_bad(stream))]
    for stream in streams:
        stream.status = Status.TOO_MANY_BAD if fails_all or stream.report.failure else Status.DONE
    if not causes:
        return None
    step = "the source or the contract" if past_limit else "the source or its settings"
    if plan.dry_run:
        return ContractError(f"{' '.join(causes)} A sync would fail. Mend {step}.")
    return ContractError(
        f"{' '.join(causes)} The good rows are loaded, but for such a stream no table was swapped and no version "
        f"activated. See {plan.destination.dataset}._tapgate_bad_records, then mend {step}."
    )


def _past_max_bad(stream: StreamLoader, dismissed: Callable[[StreamLoader], int]) -> str | None:
    report, read = stream.report, _read(stream)
    bad = sum(loader.report.bad + loader.sealed.kept_aside + loader.sealed.trimmed for loader in stream.loaders)
    limit = report.contract.max_bad
    if limit and limit.exceeded(bad, read) and limit.exceeded(bad - dismissed(stream), read):
        report.failure = f"Stream {stream.id!r}: {bad:,} of {read:,} records are bad, past `max_bad: {limit}`."
    return report.failure


def _only_bad(stream: StreamLoader) -> str | None:
    """A table is not replaced by nothing."""
    report, read = stream.report, _read(stream)
    removes = any(loader.stored and loader.stored.loaded and loader.removes_rows for loader in stream.loaders)
    kept_aside = sum(loader.report.kept_aside + loader.sealed.kept_aside for loader in stream.loaders)
    if report.failure or not (removes and read and kept_aside == read):
        return None
    report.failure = f"Stream {stream.id!r}: all its records are bad ({read:,}), so its old rows stay."
    return report.failure


def _read(stream: StreamLoader) -> int:
    return sum(loader.report.read + loader.sealed.read for loader in stream.loaders)
