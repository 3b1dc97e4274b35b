import json

import pytest

from tapgate.core.errors import ConfigError, SourceError
from tapgate.singer.catalog import Catalog, field_path, standard_metadata


def parse(*entries):
    return Catalog.parse(json.dumps({"streams": entries}), "test")


def stream_metadata(**values):
    return [{"breadcrumb": [], "metadata": {key.replace("_", "-"): value for key, value in values.items()}}]


def test_trailing_commas_go_but_strings_numbers_and_unknown_keys_stay():
    text = '{"streams": [{"stream": "a", "note": "x\\",]", "schema": {"multipleOf": 0.10,},},], "more": 1e400}'
    catalog = Catalog.parse(text, "test")
    assert list(catalog.streams) == ["a"]
    assert catalog.to_json() == '{"streams":[{"stream":"a","note":"x\\",]","schema":{"multipleOf":0.10}}],"more":1e400}'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ('{"streams": [\n{"stream": "a",},\noops]}', "line 3"),
        ('{"streams": [{"stream": "\\ud800"}]}', "stream 1 needs"),
        pytest.param('{"streams": [' + '{"items":' * 900 + "{}" + "}" * 900 + "]}", "nested too deeply", id="deep"),
        ("[]", "no list of `streams`"),
        ('{"streams": [{"schema": {}}]}', "stream 1 needs"),
        ('{"streams": [{"stream": "a"}, {"tap_stream_id": "a"}]}', 'two streams have the tap_stream_id "a"'),
        ('{"streams": [{"stream": "a", "metadata": {"selected": true}}]}', "`metadata` of stream"),
        ('{"streams": [{"stream": "a", "replication_method": "INCREMENTL"}]}', "INCREMENTL"),
    ],
)
def test_a_broken_catalog_is_the_taps_fault_or_the_users(tmp_path, text, cause):
    with pytest.raises(SourceError, match=f"^origin: .*{cause}"):
        Catalog.parse(text, "origin")
    (tmp_path / "own.json").write_text(text)
    with pytest.raises(ConfigError, match=f"own.json: .*{cause}"):
        Catalog.read(tmp_path / "own.json")


def test_reads_a_file_that_powershell_wrote_and_names_a_missing_one(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        Catalog.read(tmp_path / "own.json")
    (tmp_path / "own.json").write_text('{"streams": [{"stream": "é"}]}', encoding="utf-16")
    assert list(Catalog.read(tmp_path / "own.json").streams) == ["é"]


def test_a_taps_output_is_decoded_without_replacing_a_character():
    text = '{"streams": [\n{"stream": "é"}]}'
    assert list(Catalog.parse(text.encode("utf-8-sig"), "origin").streams) == ["é"]
    with pytest.raises(SourceError, match="line 2 is not UTF-8"):
        Catalog.parse(text.encode("cp1252"), "origin")


def test_hash_ignores_order_and_row_counts_only():
    def entry(id, rows, type_):
        return {"stream": id, "schema": {"type": type_}, "metadata": stream_metadata(row_count=rows)}

    first = parse(entry("a", 1, ["null", "object"]), entry("b", 2, "object"))
    shuffled = parse(dict(reversed(entry("b", 9, "object").items())), entry("a", 8, ["object", "null"]))
    assert first.content_hash == shuffled.content_hash
    assert first.content_hash != parse(entry("a", 1, "object"), entry("b", 2, "object")).content_hash


def test_reserved_keys_of_a_view_and_of_a_nested_field():
    sku = ["properties", "lines", "items", "properties", "sku"]
    metadata = stream_metadata(
        is_view=True,
        view_key_properties=["v"],
        table_key_properties=[],
        schema_name="s",
        database_name="d",
        row_count=3,
    )
    metadata.append({"breadcrumb": sku, "metadata": {"sql-datatype": "text", "selected-by-default": False}})
    stream = parse({"tap_stream_id": "s-a", "stream": "a", "metadata": metadata}).streams["s-a"]
    own, field = stream.metadata(), stream.metadata(tuple(sku))
    assert (stream.name, stream.keys, own.schema_name, own.database_name, own.row_count) == ("a", ("v",), "s", "d", 3)
    assert (field.sql_datatype, field.selected, field.wanted) == ("text", None, False)


def test_legacy_places_count_where_metadata_is_silent():
    entry = {
        "stream": "a",
        "key_properties": ["id"],
        "replication_method": "INCREMENTAL",
        "replication_key": "at",
        "schema": {"selected": True, "properties": {"id": {"inclusion": "automatic"}}},
        "metadata": stream_metadata(forced_replication_method="", selected=False),
    }
    stream = parse(entry).streams["a"]
    own = stream.metadata()
    assert (own.replication_method, own.replication_key, own.forced_replication_method) == ("incremental", "at", None)
    assert (stream.keys, own.selected, stream.metadata(("properties", "id")).inclusion) == (("id",), False, "automatic")


def test_fields_may_be_named_like_the_steps_of_a_breadcrumb():
    assert field_path(("properties", "items", "items", "properties", "properties")) == ("items", "properties")
    assert field_path(("properties", "tags", "items")) is None


def test_standard_metadata_reads_back():
    schema = {"properties": {"id": {}, "at": {}, "name": {}}}
    metadata = standard_metadata(schema, keys=["id"], valid_replication_keys=["at"], forced_replication="incremental")
    stream = parse({"stream": "a", "schema": schema, "metadata": metadata}).streams["a"]
    assert (stream.keys, stream.metadata().forced_replication_method) == (("id",), "incremental")
    inclusions = [stream.metadata(("properties", name)).inclusion for name in ("id", "at", "name")]
    assert inclusions == ["automatic", "automatic", "available"]
