import time

import dagster as dg
import pytest

from support.harness import Folder, free_port
from support.sensors import Daemon
from tapgate.pipeline.stored import set_state


@pytest.fixture
def daemon(topics, monkeypatch):
    with dg.DagsterInstance.ephemeral() as instance:
        daemon = Daemon(Folder(topics.folder), instance)
        monkeypatch.setattr("tapgate.assets.sensors.ticks.now", daemon.now)
        yield daemon


def requests(topics, daemon, later=0):
    topics.source()
    return [request.tags["tapgate/lag"] for request in daemon.tick("raw_lag", later).run_requests]


def test_a_count_starts_one_run_and_backs_off_while_nothing_loads(topics, cluster, daemon):
    topics.kafka["max_lag"] = {"messages": 3}
    for partition in range(2):
        cluster.send("t", {"n": 1}, partition=partition)
    assert requests(topics, daemon) == []
    cluster.send("t", {"n": 1})
    assert [len(requests(topics, daemon, later)) for later in (0, 30, 31, 61, 61)] == [1, 0, 1, 0, 1]

    queued = daemon.instance.create_run_for_job(daemon.definitions().resolve_job_def("raw_sync"))
    assert daemon.tick("raw_lag", 300).skip_message == "A run of raw is going."
    daemon.instance.delete_run(queued.run_id)
    assert daemon.run("raw_sync").success
    assert topics.column("select count(*) from t") == [3]
    assert daemon.tick("raw_lag").skip_message == "Messages: 0 unread."
    for _ in range(3):
        cluster.send("t", {"n": 1})
    assert requests(topics, daemon) == ["3 unread"]


def test_an_age_starts_a_run_and_only_selected_streams_count(topics, cluster, daemon):
    topics.kafka["max_lag"], topics.loading = {"age": "10m"}, {"select": ["t"]}
    for topic in ("t", "unselected"):
        cluster.send(topic, {"n": 1}, timestamp=1)
    assert not topics.sync()
    cluster.send("t", {"n": 2}, timestamp=int(time.time() - 120) * 1000)
    cluster.send("t", {"n": 3}, partition=1)
    assert requests(topics, daemon) == []
    assert requests(topics, daemon, 480) == ["2 unread, the oldest for 10m"]

    topics.kafka |= {"brokers": f"127.0.0.1:{free_port()}", "timeout_seconds": 0.2}
    topics.source()
    assert "did not list their topics" in daemon.tick("raw_lag").skip_message


def test_the_state_sensor_follows_offsets(topics, cluster, daemon):
    cluster.send("t", {"n": 1})
    assert not topics.sync()
    assert [sensor.name for sensor in daemon.definitions().sensors] == ["raw_drift", "raw_state"]
    daemon.tick("raw_state")
    set_back = '{"bookmarks": {"t": {"topics": {"t": {"0": {"next": 0}}}}}}'
    set_state(topics.destination, "raw", set_back)
    (event,) = daemon.tick("raw_state").asset_events
    assert event.metadata["moved"].value == "sum of the offsets of t from 1 to 0"
