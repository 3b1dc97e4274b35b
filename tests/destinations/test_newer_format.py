"""A dataset that a later release has written is refused, and left as it is."""

from datetime import UTC, datetime
from unittest import mock

import pytest

from support.destinations.backend import Dataset
from support.destinations.target import ScriptedTarget, received
from tapgate.core.bad_records import BadRecordFilter
from tapgate.core.errors import DestinationError
from tapgate.core.stored import FORMAT_VERSION
from tapgate.destinations import base as interface

FIRST = 'SCHEMA t ["id"] {"id":{"type":"integer"}}\nRECORD t {"id":1}\nRECORD t {}\nSTATE 1'
SECOND = 'RECORD u {"id":2}\nSTATE 2'
REFUSAL = f"is stored in format {FORMAT_VERSION}, .* up to {FORMAT_VERSION - 1}. Upgrade Tapgate"


def as_an_older_release():
    return mock.patch.object(interface, "FORMAT_VERSION", FORMAT_VERSION - 1)


def test_nothing_is_read_or_written(dataset):
    destination, which = dataset.destination, BadRecordFilter()
    with mock.patch.object(destination, "commit", wraps=destination.commit) as commit:
        dataset.load(FIRST)
    load = commit.call_args.args[0]

    def stored():
        tables = sorted(dataset.backend.table_names(destination))
        return tables, destination.read_source("raw"), destination.count_bad_records("raw", which)

    before = stored()
    with as_an_older_release():
        outcome = dataset.load(SECOND, source="other")
        assert (outcome.exit, outcome.states) == (1, [])
        assert "Upgrade Tapgate" in outcome.said
        for use in (
            lambda: destination.commit(load),
            lambda: destination.keep_aside(load),
            lambda: destination.add_note("raw", "topic", "text"),
            lambda: destination.expire_bad_records("raw", datetime.now(UTC)),
            lambda: destination.scan("t").to_table(),
            lambda: destination.last_run("raw", "t"),
            lambda: list(destination.bad_records("raw", which)),
        ):
            with pytest.raises(DestinationError, match=REFUSAL):
                use()
    assert stored() == before


def test_a_singer_target_is_sent_nothing(tmp_path):
    dataset = Dataset(tmp_path, ScriptedTarget())
    dataset.load(FIRST)
    sent = received(tmp_path)
    with as_an_older_release():
        assert "Upgrade Tapgate" in dataset.load(SECOND).said
    assert sent and received(tmp_path) == sent


@pytest.mark.parametrize("dataset", ["duckdb"], indirect=True)
def test_the_version_is_read_before_tables_that_may_have_another_shape(dataset):
    dataset.load(FIRST)
    later = "update _tapgate_state set format_version = 99; alter table _tapgate_tables drop definition"
    dataset.backend.run(dataset.destination, later)
    assert "is stored in format 99" in dataset.load(SECOND).said
