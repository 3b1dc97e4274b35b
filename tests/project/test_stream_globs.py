"""Settings that stand on the source, or under a glob of `streams`."""

import json
from datetime import timedelta

import pytest

from support.databases.replica import Replica
from support.played_tap import Source, entry, sends
from tapgate.assets.streams import known_streams
from tapgate.core.errors import ConfigError
from tapgate.project.config.options import LoadOptions
from tapgate.singer.catalog import Catalog
from tapgate.singer.selection import select

HIDDEN = {"transforms": [{"field": "email", "type": "MASK-HIDDEN"}], "exclude": ["phone"]}
PERSON = {"id": 1, "email": "ann@example.com", "phone": "555"}


@pytest.fixture
def files(tmp_path):
    """Configure a source with one stream of files for each given record."""

    def configure(records, **settings):
        streams = {}
        for number, (name, record) in enumerate(records.items()):
            (tmp_path / f"{number}.jsonl").write_text(json.dumps(record) + "\n")
            streams[name] = {"path": f"{number}.jsonl", "keys": ["id"]}
        replica = Replica(tmp_path, None)
        replica.configure(files=streams, **settings)
        return replica

    return configure


def test_globs_apply_in_their_order_and_the_streams_own_entry_last():
    streams = {"ab": {"deletes": "soft"}, "a*": {"write": "append", "deletes": "hard"}, "*b": {"write": "merge"}}
    settings = LoadOptions.model_validate({"write": "replace", "streams": streams}).settings()
    found = {name: (settings.of(name).write, settings.of(name).deletes) for name in ("ab", "acb", "a", "c")}
    assert found == {
        "ab": ("merge", "soft"),
        "acb": ("merge", "hard"),
        "a": ("append", "hard"),
        "c": ("replace", "soft"),
    }


def test_a_glob_hides_fields_in_those_of_its_streams_that_have_them(files, monkeypatch):
    monkeypatch.setenv("KEY", "a secret of some length")
    hashed = HIDDEN | {"transforms": [{"field": "email", "type": "HASH", "key": "${KEY}"}]}
    records = {"crm_a": PERSON, "crm_b": {"id": 1}, "crm_c": PERSON, "other": PERSON}
    own = {"transforms": [{"field": "email", "type": "HASH", "key": "a secret of some length"}]}
    replica = files(records, streams={"crm_*": hashed, "crm_c": own})
    replica.sync()
    assert replica.live("crm_a") == replica.live("crm_c")
    assert [(len(email), *rest) for _, email, *rest in replica.live("crm_a")] == [(64,)]
    assert (replica.live("crm_b"), replica.live("other")) == ([(1,)], [tuple(PERSON.values())])


def test_a_field_that_a_glob_renames_to_a_masked_name_stays_masked_under_the_streams_own_entry(files):
    streams = {"a*": {"transforms": [{"field": "mail", "type": "RENAME", "to": "email"}]}, "a": {"deletes": "hard"}}
    replica = files({"a": {"id": 1, "mail": "ann"}, "b": PERSON}, transforms=HIDDEN["transforms"], streams=streams)
    replica.sync()
    assert replica.live("a") == [(1, "hidden")]


@pytest.mark.parametrize(
    ("streams", "said"),
    [
        ({"cmr_*": HIDDEN}, "`cmr_.` matches no stream, so its masks"),
        ({"crm_*": {"exclude": ["fone"]}}, "No stream that `crm_.` matches has .*`fone`"),
        ({"crm_*": {"transforms": [{"field": "mail", "type": "SET-NULL"}]}}, "No stream that `crm_.` matches .*`mail`"),
    ],
)
def test_a_typo_in_a_glob_that_hides_or_in_its_field_loads_nothing(files, streams, said):
    replica = files({"crm_a": PERSON, "other": {"id": 1, "mail": "m", "fone": "f"}}, streams=streams)
    with pytest.raises(ConfigError, match=said):
        replica.sync()
    assert "crm_a" not in replica.destination.read_source("db").tables


def test_any_other_glob_that_matches_nothing_is_a_warning(files):
    replica = files({"a": PERSON}, streams={"b*": {"write": "append"}})
    replica.sync()
    assert replica.told.warnings == ["`b*` under `streams` matches no stream so far."]


def test_an_id_with_glob_characters_names_only_its_own_stream(files):
    replica = files({"t[1]": PERSON, "t1": PERSON}, streams={"t[1]": HIDDEN | {"table": "own"}})
    replica.sync()
    assert (replica.live("own"), replica.live("t1")) == ([(1, "hidden")], [tuple(PERSON.values())])


def test_a_stream_that_is_named_like_a_hiding_glob_does_not_lift_it(files):
    with pytest.raises(ConfigError, match="is a stream's id, and as a glob"):
        files({"t*": PERSON, "t1": PERSON}, streams={"t*": HIDDEN}).sync()


def test_a_contract_file_keeps_the_settings_of_globs(files, tmp_path):
    replica = files({"crm_a": PERSON}, streams={"crm_*": HIDDEN})
    schema = {"type": "object", "properties": {"id": {"type": "integer"}, "email": {"type": "string"}}}
    (tmp_path / "contracts").mkdir()
    contract = {"version": 1, "contract": "evolve", "tables": {"crm_a": {"schema": schema}}}
    (tmp_path / "contracts" / "db.yaml").write_text(json.dumps(contract))
    replica.sync()
    assert replica.live("crm_a") == [(1, "hidden")]


def test_definitions_take_freshness_from_globs_and_no_glob_for_a_stream(files):
    streams = {"a*": {"freshness": "2h"}, "ab": {"freshness": "none"}}
    source = files({"a": PERSON, "ab": PERSON}, freshness="1d", streams=streams).source
    assert list(known_streams(source).keys) == ["ab"]
    assert [source.options.freshness_of(name) for name in ("a", "ab", "c")] == [timedelta(hours=2), None, timedelta(1)]


def test_without_a_catalog_a_glob_masks_streams_as_they_come_and_a_misspelt_one_stops_the_load(warehouse):
    given = f'SCHEMA crm_a ["id"] {{}}\nRECORD crm_a {json.dumps(PERSON)}'
    refused = warehouse.load(given, streams={"cmr_*": HIDDEN})
    assert refused.exit == 2 and "`cmr_*`" in refused.said
    assert warehouse.load(given, streams={"crm_*": HIDDEN}).exit == 0
    assert warehouse.column("select email from raw.crm_a") == ["hidden"]


def test_a_tap_is_told_a_shared_method_only_where_it_suits(warehouse):
    source = Source(warehouse)
    source.entries = [entry("a"), entry("b", **{"forced-replication-method": "FULL_TABLE"})]
    source.entries += [entry("c", **{"valid-replication-keys": ["id"]}), entry("d"), entry("e")]
    catalog = Catalog.parse(json.dumps({"streams": source.entries}), "test")
    streams = {"d": {"replication": "log_based"}, "e": {"write": "replace"}}
    selected = select(catalog, None, warehouse.settings(replication_key="v", streams=streams)).streams
    assert [stream.replication for stream in selected.values()] == [
        "incremental",
        "full_table",
        None,
        "log_based",
        None,
    ]
    with pytest.raises(ConfigError, match="`updatd`"):
        source.sync(sends("a", 1), replication_key="updatd")
