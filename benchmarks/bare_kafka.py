"""Consume and decode, and nothing else: bare_kafka.py BROKERS REGISTRY_URL MESSAGES. Prints the seconds it took."""

import json
import sys
import time
from io import BytesIO
from urllib.request import urlopen

import fastavro
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition


def main() -> None:
    brokers, registry, left = sys.argv[1], sys.argv[2], int(sys.argv[3])
    started, schemas = time.perf_counter(), {}
    # As Tapgate sets them: with the defaults, the client would often rest for a second.
    eager = {"fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 100}
    consumer = Consumer({"bootstrap.servers": brokers, "group.id": "bare", "enable.auto.commit": False, **eager})
    topics = consumer.list_topics(timeout=30).topics.values()
    consumer.assign([TopicPartition(topic.topic, n, OFFSET_BEGINNING) for topic in topics for n in topic.partitions])
    while left:
        for message in consumer.consume(min(left, 2000), 0.05):
            data = BytesIO(message.value())
            if (id := data.read(5)) not in schemas:
                with urlopen(f"{registry}/schemas/ids/{int.from_bytes(id[1:])}") as answer:
                    schemas[id] = fastavro.parse_schema(json.loads(json.load(answer)["schema"]))
            fastavro.schemaless_reader(data, schemas[id])
            left -= 1
    print(time.perf_counter() - started)
    consumer.close()


if __name__ == "__main__":
    main()
