import json

import pytest

from tapgate.core.errors import ConfigError
from tapgate.core.settings import LoadSettings, StreamSettings
from tapgate.singer.catalog import Catalog
from tapgate.singer.selection import select

TEXT = {"type": "string"}
SCHEMA = {
    "type": "object",
    "properties": {
        "id": TEXT,
        "at": TEXT,
        "password": TEXT,
        "a.b": TEXT,
        "extra": {"type": "object"},
        "lines": {"type": "array", "items": {"type": "object", "properties": {"sku": TEXT, "cost": TEXT}}},
        "home": {"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}]},
    },
    "$defs": {"place": {"type": "object", "properties": {"city": TEXT}}},
}


def entry(id="s", fields=None, schema=SCHEMA, **own):
    metadata = [{"breadcrumb": [], "metadata": {key.replace("_", "-"): value for key, value in own.items()}}]
    metadata += [{"breadcrumb": path.split("/"), "metadata": values} for path, values in (fields or {}).items()]
    return {"stream": id, "schema": schema, "key_properties": ["id"], "metadata": metadata}


def catalog(*entries):
    return Catalog.parse(json.dumps({"streams": entries}), "test")


def select_one(stream, **settings):
    return select(catalog(stream), None, LoadSettings(streams={"s": StreamSettings(**settings)}))


def given_to_tap(selection, ids=("s",)):
    """Each stream's entry, with its metadata by breadcrumb."""
    return {
        each["tap_stream_id"]: each | {"metadata": {"/".join(m["breadcrumb"]): m["metadata"] for m in each["metadata"]}}
        for each in json.loads(selection.tap_catalog(ids))["streams"]
    }


@pytest.mark.parametrize(
    ("marks", "patterns", "expected"),
    [
        ([{}, {}, {"inclusion": "unsupported"}], None, "a1 a2"),
        ([{"selected": True}, {}, {"selected_by_default": True}], None, "a1 b[1]"),
        ([{"selected": False, "selected_by_default": True}, {}, {}], None, "a2 b[1]"),
        ([{"selected": False}] * 3, None, "a1 a2 b[1]"),
        ([{"selected": True}, {"inclusion": "automatic"}, {}], None, "a1 a2"),
        ([{}, {}, {"selected": True}], ["!a2", "a*"], "a1"),
        ([{"selected": True}, {"selected": True}, {}], ["!a2"], "a1"),
        ([{}, {}, {}], ["b[1]", "a1"], "a1 b[1]"),
    ],
)
def test_streams(marks, patterns, expected):
    streams = catalog(*(entry(id, **own) for id, own in zip(["a1", "a2", "b[1]"], marks, strict=True)))
    assert list(select(streams, patterns, LoadSettings()).streams) == expected.split()


@pytest.mark.parametrize(
    ("patterns", "settings", "message"),
    [
        (["t1", "ordres"], LoadSettings(), "`ordres` matches no stream. Did you mean `orders`.* and 71 more"),
        (["!*"], LoadSettings(), "leaves no stream.*orders"),
        (None, LoadSettings(streams={"Orders": StreamSettings()}), "no stream `Orders`.*Did you mean `orders`"),
        (None, LoadSettings(StreamSettings(exclude=("pasword",))), "No stream has.*Did you mean `password`"),
    ],
)
def test_names_that_the_catalog_lacks(patterns, settings, message):
    with pytest.raises(ConfigError, match=message):
        select(catalog(entry("orders"), *(entry(f"t{n}") for n in range(100))), patterns, settings)


def test_the_catalog_deselects_fields_but_never_a_key_or_an_automatic_one():
    fields = {
        "properties/id": {"selected": False},
        "properties/at": {"selected": False, "inclusion": "automatic"},
        "properties/password": {"selected-by-default": False},
        "properties/a.b": {"selected-by-default": False, "selected": True},
        "properties/extra": {"inclusion": "unsupported", "selected": True},
        "properties/lines/items/properties/cost": {"selected": False},
    }
    assert select_one(entry(fields=fields)).streams["s"].deselected == {("password",), ("extra",), ("lines", "cost")}


@pytest.mark.parametrize(
    ("dotted", "paths"),
    [
        ("a.b", {("a.b",)}),
        ("lines.cost", {("lines", "cost")}),
        ("home.city", {("home", "city")}),
        ("extra.x.y", set()),
        ("Home.CITY", {("home", "city")}),
        ("*ost", {("lines", "cost")}),
        ("later*", set()),
    ],
)
def test_exclude(dotted, paths):
    assert select_one(entry(), exclude=(dotted,)).streams["s"].deselected == paths


def test_a_sources_exclude_needs_one_stream():
    streams = catalog(entry("a"), entry("b", schema={"properties": {"id": TEXT}}))
    selection = select(streams, None, LoadSettings(StreamSettings(exclude=("password",))))
    assert [stream.deselected for stream in selection.streams.values()] == [{("password",)}, set()]


@pytest.mark.parametrize(
    ("stream", "settings", "message"),
    [
        (entry(), {"exclude": ("lines.cots",)}, "Did you mean `lines.cost`"),
        (entry(), {"exclude": ("password.x",)}, "not in the catalog"),
        (entry(), {"exclude": ("id",)}, "is a key"),
        (entry(), {"exclude": ("at",), "replication_key": "at"}, "is the replication key"),
        (entry(fields={"properties/at": {"inclusion": "automatic"}}), {"exclude": ("at",)}, "always sends"),
        (entry(), {"keys": ("ID",)}, "Did you mean `id`"),
        (entry(), {"replication": "incremental"}, "needs a key.*id, at"),
        (entry(), {"replication_key": "when"}, "`when`, which is not in the catalog"),
        (entry(valid_replication_keys=["at"]), {"replication_key": "id"}, "does not allow `id`.*are: at"),
        (entry(forced_replication_method="FULL_TABLE"), {"replication_key": "at"}, "forces full_table"),
        (entry(forced_replication_method="INCREMENTAL"), {"replication": "full_table"}, "forces incremental"),
        (entry(replication_key="at"), {"write": "replace"}, "replace.*incremental"),
        (entry(), {"write": "replace", "replication": "log_based"}, "replace.*log_based"),
    ],
)
def test_settings_that_do_not_fit(stream, settings, message):
    with pytest.raises(ConfigError, match=message):
        select_one(stream, **settings)


@pytest.mark.parametrize(
    ("own", "settings", "effective", "written"),
    [
        ({}, {}, (None, None), ("FULL_TABLE", None)),
        ({"valid_replication_keys": ["at"]}, {}, (None, None), (None, None)),
        ({"replication_key": "at"}, {}, ("incremental", "at"), ("INCREMENTAL", "at")),
        ({"forced_replication_method": "INCREMENTAL"}, {}, ("incremental", None), ("INCREMENTAL", None)),
        (
            {"valid_replication_keys": ["at"]},
            {"replication": "incremental"},
            ("incremental", "at"),
            ("INCREMENTAL", "at"),
        ),
        ({"replication_key": "at"}, {"replication": "full_table"}, ("full_table", None), ("FULL_TABLE", None)),
        ({"forced_replication_method": ""}, {"replication": "log_based"}, ("log_based", None), ("LOG_BASED", None)),
    ],
)
def test_replication(own, settings, effective, written):
    selection = select_one(entry(**own), **settings)
    assert (selection.streams["s"].replication, selection.streams["s"].replication_key) == effective
    given = given_to_tap(selection)["s"]
    assert (given.get("replication_method"), given.get("replication_key")) == written
    assert (given["metadata"][""].get("replication-method"), given["metadata"][""].get("replication-key")) == written


def test_the_tap_gets_just_the_asked_streams_with_their_fields_and_view_keys():
    streams = catalog(entry("s", is_view=True, custom=1), entry("t", selected=True, inclusion="automatic"))
    before = streams.to_json()
    settings = LoadSettings(streams={"s": StreamSettings(exclude=("password", "lines.cost"), keys=("at",))})
    given = given_to_tap(select(streams, ["*"], settings))
    metadata = given["s"]["metadata"]
    assert (metadata[""]["selected"], metadata[""]["view-key-properties"], metadata[""]["custom"]) == (True, ["at"], 1)
    deselected = {path for path, values in metadata.items() if not values["selected"]}
    assert deselected == {"properties/password", "properties/lines/items/properties/cost"}
    assert metadata["properties/at"] == {"selected": True}
    assert given["t"]["metadata"][""] == {"selected": False, "inclusion": "available"}
    assert streams.to_json() == before


def test_a_legacy_tap_finds_the_selection_in_its_schema():
    schema = given_to_tap(select_one({"stream": "s", "schema": SCHEMA}, exclude=("password",)))["s"]["schema"]
    assert (schema["selected"], schema["properties"]["id"]["selected"]) == (True, True)
    assert schema["properties"]["password"]["selected"] is False
