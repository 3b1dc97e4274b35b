from tapgate.assets.status import source_status
from tapgate.project.check import SourceCheck


def test_the_registry_is_tried_even_where_no_message_needs_it(topics, cluster, registry):
    cluster.send("t", '{"id": 1}')
    topics.kafka |= {"value_format": "avro", "registry": registry.url}
    registry.login = "Basic another"
    found = {finding.subject: finding for finding in SourceCheck(topics.source()).source()}
    assert found["the offsets of t"].status == "ok"
    assert "refused the login" in found["the schema registry"].message
    registry.login = None
    assert "failed" not in [finding.status for finding in SourceCheck(topics.source()).source()]


def test_status_counts_the_unread_messages_of_each_stream(topics, cluster):
    for topic in "ab":
        cluster.send(topic, '{"id": 1}')
    topics.sync()
    cluster.send("b", '{"id": 2}')
    assert [stream.lag_messages for stream in source_status(topics.source(), None).streams] == [0, 1]
