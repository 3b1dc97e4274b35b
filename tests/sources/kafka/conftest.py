import pytest

from support.kafka import KafkaProject
from support.servers.kafka import kafka_cluster, schema_registry
from tapgate.sources.kafka import registry as registry_client


@pytest.fixture
def cluster():
    with kafka_cluster() as cluster:
        yield cluster


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(registry_client, "FIRST_PAUSE_MS", 0)
    with schema_registry() as registry:
        yield registry


@pytest.fixture
def topics(tmp_path, cluster):
    return KafkaProject(tmp_path, cluster)
