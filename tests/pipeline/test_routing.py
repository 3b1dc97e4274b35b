"""Routes beyond tests/data/cases/routing.toml: refreshes, replay, routers, contract files and many schemas."""

import re
from itertools import permutations

import pytest

from contracts.test_check import assert_same, load_all, make_runs, small_steps
from support.played_tap import Source, entry, sends
from support.seeds import seeds
from support.warehouse import Warehouse, batch_of, messages
from tapgate.core.errors import ConfigError, DestinationError, SourceError
from tapgate.core.events import StreamSchema
from tapgate.pipeline import stored

MERGED = {"table": "merged"}
BY_KIND = {"table": "e_{kind}"}
KINDS = '["id"] {"id":{"type":"integer"},"kind":{"type":["string","null"]},"v":{"type":["integer","null"]}}'
BOTH = 'STATE {"bookmarks":{"a":1,"b":1}}'
ROWS = "select _tapgate_stream, id from merged order by all"


@pytest.fixture
def source(warehouse):
    return Source(warehouse)


def without_idle_schemas(run):
    """A routed table hears of a SCHEMA only with a record."""
    kept, has_record = [], set()
    for line in reversed(run.splitlines(keepends=True)):
        kind, stream = re.match(rb'{"type": "(\w+)"(?:, "stream": "(\w)")?', line).groups()
        kept += [line] if kind != b"SCHEMA" or stream in has_record else []
        has_record = has_record | {stream} if kind == b"RECORD" else has_record - {stream if kind == b"SCHEMA" else 0}
    return b"".join(reversed(kept))


@seeds(6)
def test_a_table_of_its_own_by_record_holds_what_the_unrouted_one_does(seed, tmp_path):
    runs, settings = make_runs(seed, [["id"], [], None])
    runs = list(map(without_idle_schemas, runs))
    settings["transforms"] = [{"field": "_sdc_home", "type": "SET", "from": "stream"}]
    plain = load_all(tmp_path / "plain", runs, settings)
    with small_steps():
        tables, counts = load_all(tmp_path / "routed", runs, settings | {"route": {"table": "{_sdc_home}"}})
    for name, (types, rows) in tables.items():
        types.pop("_tapgate_stream", None)
        assert {row.pop("_tapgate_stream", name) for row in rows} <= {name}
    assert_same(plain, (tables, counts))


def test_each_table_of_a_route_by_field_is_reported(warehouse):
    records = (f'RECORD t {{"id":{n},"kind":"{"ab"[n % 2]}"}}' for n in range(100))
    report = warehouse.load("\n".join([f"SCHEMA t {KINDS}", *records]), route=BY_KIND).report
    assert [(each.table, each.written) for each in report.streams["t"].routed] == [("e_a", 50), ("e_b", 50)]
    assert warehouse.rows("select count(*), sum(id % 2) from e_b") == [[50, 50]]


def test_refreshing_one_stream_leaves_the_other_and_refreshing_all_rebuilds(source, warehouse):
    source.sync(sends("a", 1), sends("b", 1), BOTH, route=MERGED)
    source.sync(sends("a", 2), only=["a"], full_refresh=True, route=MERGED)
    assert warehouse.rows(ROWS) == [["a", 2], ["b", 1]]
    assert stored.read_stream(warehouse.destination, "s", "b", ["id"]).to_pylist() == [{"id": 1}]

    report = source.sync(sends("a", 3), full_refresh=True, route=MERGED)
    assert isinstance(report.error, SourceError) and "'b', whose rows would be lost" in str(report.error)
    assert warehouse.rows(ROWS) == [["a", 2], ["b", 1]]

    text = {"id": {"type": "string"}}
    source.sync(sends("a", '"x"', fields=text), sends("b", '"y"', fields=text), full_refresh=True, route=MERGED)
    assert warehouse.rows(ROWS) == [["a", "x"], ["b", "y"]]


def test_a_stream_whose_table_changes_is_read_again_and_never_doubled(source, warehouse):
    for route in ("none", MERGED, "none", MERGED):
        source.sync(sends("a", 1), sends("b", 1), BOTH, route=route, write="append")
        assert source.given is None
    assert warehouse.rows(ROWS) == [["a", 1], ["b", 1]]
    assert warehouse.column("select id from a") == [1]
    source.sync(sends("a", 2), BOTH, route=MERGED, write="append")
    assert source.given == {"bookmarks": {"a": 1, "b": 1}}


def test_every_stream_of_a_dropped_table_is_read_again_even_in_a_later_run(source, warehouse):
    source.sync(sends("a", 1), sends("b", 1), BOTH, route=MERGED)
    warehouse.execute("drop table raw.merged")
    source.sync(sends("a", 1), BOTH, only=["a"], route=MERGED)
    source.sync(sends("b", 1), BOTH, only=["b"], route=MERGED)
    assert source.given == {"bookmarks": {"a": 1}}
    assert warehouse.rows(ROWS) == [["a", 1], ["b", 1]]


def test_a_reset_forgets_only_its_streams_versions(source, warehouse):
    source.sync(sends("a", 1), sends("b", 1), "ACTIVATE a 9", "ACTIVATE b 9", BOTH, route=MERGED)
    stored.reset_state(warehouse.destination, "s", ["a"])
    source.sync(sends("a", 2), sends("b", 2), "ACTIVATE a 1", "ACTIVATE b 1", route=MERGED, deletes="hard")
    assert warehouse.rows(ROWS) == [["a", 2], ["b", 1], ["b", 2]]


def test_a_taps_change_log_is_routed_only_by_its_keys(source, warehouse):
    source.entries = [entry("a", **{"replication-method": "LOG_BASED"})]
    with pytest.raises(ConfigError, match="could not be routed by `v`"):
        source.sync(route={"table": "t_{v}"})
    source.sync(sends("a", 1), route={"table": "t_{id}"})
    assert warehouse.column("select id from t_1") == [1]
    with pytest.raises(DestinationError, match="routed to the tables t_1"):
        stored.read_stream(warehouse.destination, "s", "a")


def test_replay_routes_again_and_brings_back_nothing_that_a_swap_removed(warehouse):
    frozen = {"route": BY_KIND, "contract": "freeze-and-discard"}
    warehouse.load(f'SCHEMA t {KINDS}\nRECORD t {{"id":1,"kind":"a"}}', **frozen)
    bad = ['{"id":2,"kind":"a","v":"x"}', '{"id":3,"kind":"b"}', '{"id":4}']
    warehouse.load("\n".join([f"SCHEMA t {KINDS}", *(f"RECORD t {each}" for each in bad)]), **frozen)
    counts = warehouse.replay(route=BY_KIND).streams["t"]
    assert (counts.replayed, counts.left) == (2, {"its route still gives it no table": 1})
    assert (warehouse.column("select id from e_a order by id"), warehouse.column("select id from e_b")) == ([1, 2], [3])

    warehouse.load(f'SCHEMA t {KINDS}\nRECORD t {{"id":1,"kind":"a"}}', route=BY_KIND, write="replace")
    assert warehouse.replay(route=[BY_KIND, {"table": "rest"}]).streams["t"].replayed == 0
    assert warehouse.rows("TABLES") == ["e_a", "e_b"]


def test_a_router_sees_the_whole_record_and_its_failure_loses_nothing(warehouse, monkeypatch):
    (warehouse.folder / "seen_routers.py").write_text(
        "class Router:\n"
        "    def table_for(self, record):\n"
        "        print('not state')\n"
        "        name = record.value.pop('name')\n"
        "        return name and f\"{record.topic}_{record.headers['h']}_{record.key}_{record.value_schema}_{name}\"\n"
    )
    monkeypatch.chdir(warehouse.folder)
    message = {"topic": "top", "offset": 5, "key": "k", "headers": {"h": "x"}}
    records = batch_of("t", [{"name": "n"}, {"name": None}, {"id": 3}], schema_id=[1] * 3, message=[message] * 3)
    copied = [
        {"field": name, "type": "SET", "from": of} for name, of in (("o", "offset"), ("h", "header.h"), ("k", "key"))
    ]
    route = [{"python": "seen_routers:Router"}, {"table": "rest"}]
    warehouse.run([StreamSchema("t", {}, (), 1, {"value": "avro"}), records], route=route, transforms=copied)
    assert warehouse.rows("select name, o, h, k from top_x_k_avro_n") == [["n", 5, "x", "k"]]
    assert warehouse.column("select o from rest") == [5]
    assert warehouse.column("select message from bad") == ["the router seen_routers:Router raised KeyError: 'name'"]


@pytest.mark.parametrize(
    ("route", "words"),
    [
        ({"match": "(", "table": "x"}, "not a regular expression"),
        ({"match": "a", "table": "x_\\1"}, "does not fit `match`"),
        ({"table": "x_{kind"}, "has a brace"),
        ({"table": "x_{ kind }"}, "has a space"),
        ("merged", "must be a rule such as"),
        ({"match": "a"}, "needs either `table` or `python`"),
        ({"python": "nowhere:router"}, "cannot be imported"),
    ],
)
def test_a_wrong_route_is_refused(warehouse, route, words):
    outcome = warehouse.load("RECORD a {}", route=route)
    assert outcome.exit == 2 and words in outcome.said


def numbered(number, properties, required=()):
    schema = {"type": "object", "properties": {name: {"type": kind} for name, kind in properties.items()}}
    return StreamSchema("t", schema | {"required": list(required)}, (), number, {"rank": number})


def under(*pairs):
    """Gives the schemas, and one batch with a record for each."""
    schemas, records = zip(*pairs, strict=True)
    return [*schemas, batch_of("t", records, schema_id=[schema.id for schema in schemas])]


VERSIONS = [
    (numbered(1, {"a": "integer", "b": "integer", "n": "integer"}, "ab"), {"a": 1, "b": 1, "n": 1}),
    (numbered(2, {"a": "integer", "c": "string", "n": "number"}, "ac"), {"a": 2, "c": "x", "n": 2}),
    (numbered(3, {"a": "integer", "b": "string"}), {"a": 3, "b": "y"}),
]


def test_schemas_in_any_order_give_one_table_in_one_commit(tmp_path):
    for place, order in enumerate(permutations(VERSIONS)):
        warehouse = Warehouse(tmp_path / str(place))
        report = warehouse.run(under(*order), contract="freeze-and-discard")
        assert len(report.load_ids) == 1 and not report.streams["t"].breaches
        assert [row[:2] for row in warehouse.rows("describe t")[:4]] == [
            ["a", "BIGINT"],
            ["b", "VARCHAR"],
            ["c", "VARCHAR"],
            ["n", "DOUBLE"],
        ]
        assert warehouse.rows("select a, b, c, n from t order by a") == [
            [1, "1", None, 1],
            [2, None, "x", 2],
            [3, "y", None, None],
        ]


def test_frozen_rules_judge_a_record_by_its_own_schema_and_a_new_one_does_not_loosen_them(warehouse):
    frozen = {"contract": {"rules": "freeze-and-discard"}}
    warehouse.run(under(*VERSIONS[:2]), **frozen)
    looser = numbered(4, {"a": "integer", "c": "string", "n": "number"})
    warehouse.run(under(VERSIONS[0], (looser, {"a": 4}), (looser, {"a": 5, "c": "z"})), **frozen)
    assert warehouse.column("select a from t order by a") == [1, 1, 2, 5]
    assert warehouse.replay(**frozen).streams["t"].refused == 1
    assert warehouse.replay().streams["t"].replayed == 1


def test_a_route_by_record_leaves_the_earlier_fixed_table_unless_it_leads_there(source, warehouse):
    source.sync(sends("a", 1, 2), sends("b", 1), BOTH, route=MERGED, write="append")
    by_id = {"route": MERGED, "write": "append", "streams": {"a": {"route": {"table": "t_{id}"}}}}
    for full_refresh in (False, True):
        assert not source.sync(sends("a", 2), sends("b", 1), BOTH, full_refresh=full_refresh, **by_id).error
        assert warehouse.column("select id from merged where _tapgate_stream = 'a' order by id") == [1, 2]
    assert warehouse.column("select id from t_2") == [2]

    source.sync(sends("a", 1, 2), sends("b", 1), BOTH, route=MERGED, write="append")
    source.sync(sends("a", 2), sends("b", 1), BOTH, route=[{"table": "t_{v}"}, MERGED], write="append")
    assert warehouse.rows(ROWS) == [["a", 2], ["b", 1]]


def test_an_activation_does_not_delete_the_row_of_a_record_that_got_no_table(warehouse):
    for version, record in enumerate(['{"id":1,"kind":"a"}', '{"id":1}'], 1):
        lines = f'SCHEMA t {KINDS}\nRECORD t {record} {{"version":{version}}}\nACTIVATE t {version}'
        outcome = warehouse.load(lines, route=BY_KIND, deletes="hard")
    assert warehouse.column("select id from e_a") == [1] and "a record got no table" in outcome.said


def test_a_delete_without_the_route_field_does_not_vanish_in_the_table_for_the_rest(warehouse):
    gone = '"_sdc_deleted_at":"2025-01-01T00:00:00Z"'
    records = ['"id":1,"kind":"a"', '"id":2', '"id":3,"kind":null', f'"id":3,"kind":null,{gone}', f'"id":1,{gone}']
    lines = [f"SCHEMA t {KINDS}", *(f"RECORD t {{{each}}}" for each in records)]
    warehouse.load("\n".join(lines), route=[BY_KIND, {"table": "rest"}], deletes="hard")
    assert [warehouse.column(f"select id from {table}") for table in ("rest", "e_a", "bad")] == [[2], [], []]


def test_a_mended_router_sees_in_a_replay_what_it_saw_in_the_run(warehouse, monkeypatch):
    (warehouse.folder / "mended_routers.py").write_text(
        "def broken(record):\n"
        "    return 'e_1' if record.value['id'] == 1 else 1 / 0\n"
        "def mended(record):\n"
        "    return f\"{record.headers['h']}_{record.value_schema}\" if record.topic else f\"e_{record.key['id']}\"\n"
    )
    monkeypatch.chdir(warehouse.folder)
    given, message = [messages(sends("t", 1, 2))], {"topic": "top", "headers": {"h": "clear"}}
    for stream in "km":
        given.append(StreamSchema(stream, {}, (), 1, {"value": "avro"}))
        given.append(batch_of(stream, [{"id": 3}], schema_id=[1], message=[message]))
    masked = {"m": {"exclude": ["pin*"]}}
    warehouse.run(given, route={"python": "mended_routers:broken"}, streams=masked)
    report = warehouse.replay(route={"python": "mended_routers:mended"}, streams=masked)
    assert warehouse.rows("TABLES") == ["clear_avro", "e_1", "e_2"]
    assert warehouse.rows("COLUMNS clear_avro") == ["id"] and warehouse.rows("VALUES clear_avro") == [["3"]]
    assert "not kept under masks" in str(report.streams["m"].left)
    assert warehouse.column("select stream from bad where record like '%clear%'") == ["k"]


def test_an_excluded_route_field_is_refused(source):
    with pytest.raises(ConfigError, match="routed by `v`, which is excluded"):
        source.sync(route={"table": "t_{v}"}, exclude=["v"])


def test_text_keys_are_not_made_one_by_another_streams_integer_column(warehouse):
    texts = sends("b", '"2"', '"2.0"', fields={"id": {"type": "string"}})
    outcome = warehouse.load(f"{sends('a', 1)}\n{texts}", route=MERGED)
    assert "id is text, but merged.id is integer" in outcome.said
    assert warehouse.rows(ROWS) == [["a", 1], ["b", 2]] and warehouse.column("select reason from bad") == ["key"]


def test_a_stream_that_joins_a_table_with_other_keys_is_told_so(warehouse):
    warehouse.load(sends("a", 1), route=MERGED)
    assert "is routed to merged, which holds rows" in warehouse.load(sends("b", 1), route=MERGED, keys=["v"]).said


def test_a_route_field_that_the_catalog_lacks_is_warned_of(source):
    source.sync(route={"table": "t_{idd}"})
    assert "no field `idd` to route by. Did you mean `id`?" in source.told.heard[0]
