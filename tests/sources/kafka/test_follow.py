"""`--follow` on topics."""

from support.following import followed
from tapgate.core.errors import SourceUnavailableError


def test_messages_are_committed_as_they_come_and_lost_brokers_are_tried_again(topics, cluster):
    topics.kafka |= {"value_format": "json", "timeout_seconds": 2}
    cluster.send("clicks", {"n": 0})
    with followed(topics.source()) as follower:
        for number in (1, 2):
            cluster.send("clicks", {"n": number}, partition=number % 2)
            cluster.flush()
            follower.until(lambda last=number: topics.column("select n from clicks order by n") == [*range(last + 1)])
        cluster.stop()
        follower.until(lambda: any(warning.startswith("Trying again") for warning in follower.warnings))
    assert isinstance(follower.report.error, SourceUnavailableError)
    assert follower.report.streams["clicks"].written == 3
    assert topics.offsets("clicks") == [2, 1, 0, 0]
