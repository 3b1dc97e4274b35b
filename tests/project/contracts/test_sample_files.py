import json

import pytest

from tapgate.core.errors import ConfigError
from tapgate.core.settings import LoadSettings
from tapgate.project.contracts.drafts import Drafter

EVENTS = [
    {"type": "state", "n": 1, "at": "2024-06-01T12:00:00Z", "user": {"zip": "007"}, "never": None},
    {"type": "record", "n": 1.5, "at": None, "tags": ["a"], "day": "2024-06-01"},
]
LINES = "".join(json.dumps(event) + "\n" for event in EVENTS)


@pytest.fixture
def drafts(tmp_path):
    def drafts(content, stream=None, warn=lambda _: None):
        path = tmp_path / "sample.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Drafter(LoadSettings(), None, warn).from_sample(path, stream)

    return drafts


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
        json.dumps(EVENTS, indent=2).encode("utf-8-sig"),
        "\n".join(json.dumps(event, indent=2) for event in EVENTS),
        "\n".join(json.dumps({"type": "RECORD", "stream": "events", "record": event}) for event in EVENTS),
    ],
    ids=["lines", "windows", "array", "pretty", "singer"],
)
def test_every_form_of_a_sample_gives_the_same_schema(drafts, content):
    warnings = []
    (draft,) = drafts(content, "events", warnings.append)
    assert draft.schema["properties"] == {
        "at": {"type": ["string", "null"], "format": "date-time"},
        "day": {"type": ["string", "null"], "format": "date"},
        "n": {"type": ["number", "null"]},
        "tags": {"type": ["array", "null"], "items": {"type": "string"}},
        "type": {"type": ["string", "null"]},
        "user": {"type": ["object", "null"], "properties": {"zip": {"type": ["string", "null"]}}},
    }
    assert warnings == ["events: never is left out, as it is null throughout the sample. Add it with its type"]


def test_a_schema_message_gives_keys_and_rules_and_records_add_to_it(drafts):
    schema = {"properties": {"id": {"type": "integer", "minimum": 1}}}
    messages = [
        {"type": "SCHEMA", "stream": "a", "schema": schema, "key_properties": ["id"]},
        {"type": "RECORD", "stream": "a", "record": {"id": 1, "more": True, "_sdc_lsn": 4}},
        {"type": "STATE", "value": {}},
    ]
    (draft,) = drafts(json.dumps(messages))
    assert (draft.stream, draft.keys) == ("a", ("id",))
    assert draft.schema["properties"] == {
        "id": {"type": "integer", "minimum": 1},
        "more": {"type": ["boolean", "null"], "x-undeclared": True},
    }


@pytest.mark.parametrize(
    ("content", "stream", "said"),
    [
        (LINES, None, "Say whose they are with --stream"),
        (LINES + '{"password": "hunter2"', "s", "sample.json:3: not valid JSON"),
        ('[{}, "hunter2"]', "s", "item 2: is not a JSON object"),
        ("[]", "s", "holds no record"),
        ('{"type": "RECORD", "stream": "orders", "record": {}}\n{"a": "hunter2"}', None, ":2: is not a whole Singer"),
        ('{"type": "RECORD", "stream": "orders", "record": {}}', "order", "Did you mean `orders`?"),
    ],
)
def test_a_bad_sample_is_refused_without_quoting_it(drafts, content, stream, said):
    with pytest.raises(ConfigError) as error:
        drafts(content, stream)
    assert said in str(error.value)
    assert "hunter2" not in str(error.value)
