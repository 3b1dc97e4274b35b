import logging
import re

from support.harness import wait_until
from tapgate.core.progress import Forecast
from tapgate.resources.run_log import RunLog


def test_the_time_left_follows_from_the_rate_since_the_first_rows():
    now = [0]
    forecast = Forecast(lambda: now[0])
    forecast.expect({"a": 1_000, "b": 99_000})
    now[0] = 50  # a wait for the snapshot to begin
    forecast.note({"a": 500, "log": 70_000})
    assert forecast.text() == "500 of about 100,000 rows (0%)"
    now[0] = 150
    forecast.note({"a": 2_000, "b": 500})
    assert forecast.text() == "2,500 of about 101,000 rows (2%), about 1 h 22 min left"
    forecast.expect({"b": 500})
    assert forecast.text() is None


def test_the_dagster_log_tells_how_far_a_snapshot_is(caplog):
    caplog.set_level(logging.INFO)
    with RunLog(logging.getLogger("step")) as log:
        log.expect({"a": 1_000})
        log.progress({"a": 100})
        wait_until(lambda: log.progress({"a": 250}) or caplog.text, "it has told of its progress")
    assert re.search(r"Snapshot: 250 of about 1,000 rows \(25%\), about \d+ s left", caplog.text)
