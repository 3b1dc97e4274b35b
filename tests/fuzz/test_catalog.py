"""Any catalog gives a selection that a tap can be handed, or an error of ours."""

from hypothesis import example, given
from hypothesis import strategies as st

from fuzz.effort import examples, usual_stack
from fuzz.mutations import as_json, damaged, mutated
from tapgate.core.errors import TapgateError
from tapgate.core.settings import LoadSettings, StreamSettings
from tapgate.singer.catalog import Catalog
from tapgate.singer.selection import select

LINES = {"type": "array", "items": {"type": "object", "properties": {"sku": {"type": "string", "selected": False}}}}
ORDERS = {
    "tap_stream_id": "public-orders",
    "stream": "orders",
    "table_name": "orders",
    "schema": {
        "type": "object",
        "properties": {"id": {"type": "integer"}, "at": {"$ref": "#/definitions/time"}, "lines": LINES},
        "definitions": {"time": {"anyOf": [{"type": "string", "format": "date-time"}, {"type": "null"}]}},
    },
    "metadata": [
        {
            "breadcrumb": [],
            "metadata": {
                "selected": True,
                "schema-name": "public",
                "table-key-properties": ["id"],
                "replication-method": "INCREMENTAL",
                "valid-replication-keys": ["at"],
                "row-count": 3,
            },
        },
        {"breadcrumb": ["properties", "id"], "metadata": {"inclusion": "automatic"}},
        {"breadcrumb": ["properties", "lines", "items", "properties", "sku"], "metadata": {"inclusion": "unsupported"}},
    ],
}
CATALOG = {"streams": [ORDERS, {"stream": "old", "schema": {}, "key_properties": ["id"], "is_view": True}]}
WORDS = "allOf oneOf additionalProperties required replication-key forced-replication-method view-key-properties"
VALID = as_json(CATALOG).encode()
CHOICES = [
    (None, LoadSettings()),
    (["*", "!old"], LoadSettings(StreamSettings(exclude=("lines.sku",)))),
    (["*"], LoadSettings(StreamSettings(keys=("id",), replication="log_based"))),
]


def chain_of_references(length):
    links = {f"d{number}": {"$ref": f"#/definitions/d{number + 1}"} for number in range(length)}
    schema = {"properties": {"lines": {"$ref": "#/definitions/d0"}}, "definitions": links}
    return as_json({"streams": [{"stream": "t", "schema": schema}]}).encode()


@examples(200)
@given(mutated(CATALOG, WORDS.split()).map(as_json).map(str.encode) | damaged(st.just(VALID)))
@example(VALID)
@example(chain_of_references(2000))
@usual_stack()
def test_from_text_to_the_taps_own_copy(data):
    try:
        catalog = Catalog.parse(data.decode(errors="replace"), "catalog")
    except TapgateError:
        assert data != VALID
        return
    assert Catalog.parse(catalog.to_json().encode().decode(), "cache").content_hash == catalog.content_hash
    assert {id for ids in catalog.aliases().values() for id in ids} == catalog.streams.keys()
    for patterns, settings in CHOICES:
        try:
            selection = select(catalog, patterns, settings)
        except TapgateError:
            assert data != VALID
            continue
        for_tap = Catalog.parse(selection.tap_catalog(selection.streams).encode().decode(), "the tap's copy")
        assert {id for id, stream in for_tap.streams.items() if stream.metadata().selected} == selection.streams.keys()
