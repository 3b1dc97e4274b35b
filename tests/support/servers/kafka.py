"""librdkafka's mock cluster, and a small schema registry, both on loopback and in this process.

The mock makes a topic on first use, with four partitions, and keeps the last 5 MB of each.
"""

import io
import json
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import fastavro
from confluent_kafka import Producer

PARTITIONS = 4


class Cluster:
    def __init__(self, linger_ms):
        self._producer = Producer({"test.mock.num.brokers": 1, "log_level": 0, "linger.ms": linger_ms})
        (broker,) = self._producer.list_topics(timeout=30).brokers.values()
        self.address = f"{broker.host}:{broker.port}"

    def send(self, topic, value, key=None, partition=0, **more):
        """Dicts and lists are sent as JSON."""
        value, key = (json.dumps(part) if isinstance(part, dict | list) else part for part in (value, key))
        while True:
            try:
                return self._producer.produce(topic, value, key, partition, **more)
            except BufferError:
                self.flush()

    def flush(self):
        assert self._producer.flush(60) == 0

    def stop(self):
        self._producer = None  # the cluster lives as long as its producer


@contextmanager
def kafka_cluster(linger_ms=1):
    cluster = Cluster(linger_ms)
    try:
        yield cluster
    finally:
        cluster.stop()


def framed(id, payload):
    return b"\0" + id.to_bytes(4) + payload


def avro_bytes(schema, value):
    data = io.BytesIO()
    fastavro.schemaless_writer(data, schema, value)
    return data.getvalue()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        registry, path = self.server, unquote(urlsplit(self.path).path)
        registry.requests.append(path)
        path = unquote(self.path) if unquote(self.path) in registry.answers else path
        if registry.failures:
            status, body = registry.failures.pop(0), {"message": "out of order"}
        elif registry.login != self.headers["Authorization"]:
            status, body = 401, {"error_code": 401}
        elif path in registry.answers and (path not in registry.deleted or "deleted=true" in self.path):
            status, body = 200, registry.answers[path]
        else:
            status, body = 404, {"error_code": 40403 if path.startswith(("/schemas/", "/subjects/")) else 404}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers, self.requests = {}, []
        self.failures = []  # statuses for the next requests
        self.login = None
        self.deleted = set()  # paths of versions that are soft-deleted

    def add(self, id, schema, language=None, references=None):
        """As version 1 of a subject of its own. `references` gives ids by name. Returns its GUID."""
        answer = {"schema": json.dumps(schema), **({"schemaType": language} if language else {})}
        answer["references"] = [
            {"name": name, "subject": f"subject/{other}", "version": 1} for name, other in (references or {}).items()
        ]
        guid = uuid.UUID(int=id)
        for path in (f"/schemas/ids/{id}", f"/schemas/guids/{guid}", f"/subjects/subject/{id}/versions/1"):
            self.answers[path] = answer
        return guid

    def writer(self, id, schema):
        """Registers an Avro schema, and returns what frames a value under it."""
        self.add(id, schema)
        parsed = fastavro.parse_schema(schema)
        return lambda value: framed(id, avro_bytes(parsed, value))


@contextmanager
def schema_registry(tls=None):
    with Registry() as registry:
        if tls:
            registry.socket = tls.wrap_socket(registry.socket, server_side=True)
            registry.url = registry.url.replace("http", "https")
        threading.Thread(target=registry.serve_forever, args=(0.01,)).start()
        try:
            yield registry
        finally:
            registry.shutdown()
