"""The table of loads, which is the same in every destination."""

from collections.abc import Iterable
from datetime import datetime
from itertools import takewhile

import msgspec

from tapgate.core.load import Load, Tally
from tapgate.schema import types as t

FIELDS = t.named_fields(
    load_id=t.Text(), run_id=t.Text(), source=t.Text(), revision=t.Integer(), loaded_at=t.Timestamp(), streams=t.Text()
)


def row(load: Load, tallies: dict[str, Tally]) -> tuple[str, str, str, int, datetime, str]:
    return load.id, load.run_id, load.source, load.revision + 1, load.time, msgspec.json.encode(tallies).decode()


def tallies_in(streams: str) -> dict[str, Tally]:
    return msgspec.json.decode(streams, type=dict[str, Tally])


def last_run(newest_first: Iterable[tuple[str, str]], stream: str) -> list[Tally]:
    """Collect the stream's tallies from each load's `run_id` and `streams`, reading no further than its last run."""
    loads = ((run, tallies_in(streams).get(stream)) for run, streams in newest_first)
    run_id, last = next(((run, tally) for run, tally in loads if tally), ("", None))
    earlier = (tally for _, tally in takewhile(lambda load: load[0] == run_id, loads))
    return [tally for tally in (last, *earlier) if tally][::-1]
