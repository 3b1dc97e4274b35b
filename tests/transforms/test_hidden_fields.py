"""A value of a masked or excluded field is stored nowhere, whatever happens to names and settings."""

import hashlib
import json

import pytest

from support.played_tap import Source, entry
from support.warehouse import batch_of
from tapgate.core.errors import ConfigError

SECRET = "hunter2"
TEXT = {"type": ["string", "null"]}
HASHED = hashlib.sha256(SECRET.encode()).hexdigest()


def mask(field, **more):
    return {"transforms": [{"field": field, "type": "MASK-HIDDEN", **more}]}


def exclude(*fields):
    return {"exclude": list(fields)}


def hashed(field, **more):
    return {"field": field, "type": "HASH", "key": False, **more}


def rename(field, to):
    return {"field": field, "type": "RENAME", "to": to}


either_way = pytest.mark.parametrize("hide", [mask, exclude])


def declared(value):
    if isinstance(value, list):
        return {"type": ["array", "null"], "items": declared(value[0])}
    if isinstance(value, dict):
        return {"type": ["object", "null"], "properties": {name: declared(item) for name, item in value.items()}}
    return {"type": ["integer", "null"]} if isinstance(value, int) else TEXT


def sends(stream="t", id=1, schema=True, **fields):
    """A record, and a SCHEMA that declares just its fields."""
    record = {"id": id, **fields}
    lines = [f'SCHEMA {stream} ["id"] {json.dumps(declared(record)["properties"])}'] if schema else []
    return "\n".join([*lines, f"RECORD {stream} {json.dumps(record)}", ""])


def is_stored(warehouse, text=SECRET):
    tables = warehouse.column("select table_name from duckdb_tables()") if warehouse.path.exists() else []
    return text in json.dumps([warehouse.rows(f"from {name}") for name in tables])


def stopped(outcome, *words):
    assert SECRET not in outcome.said
    assert (outcome.exit, [word for word in words if word not in outcome.said]) == (2, []), outcome.said


@pytest.fixture
def source(warehouse):
    return Source(warehouse)


def catalog(source, **streams):
    source.entries = [
        entry(id) | {"schema": {"properties": {"id": {"type": "integer"}} | dict.fromkeys(fields, TEXT)}}
        for id, fields in streams.items()
    ]


class TestSettings:
    @either_way
    @pytest.mark.parametrize("own", [mask, exclude])
    def test_a_streams_own_add_to_the_sources(self, warehouse, hide, own):
        warehouse.load(sends(a=SECRET, b=SECRET, c="x"), **hide("a"), streams={"t": own("b")})
        assert (warehouse.column("select c from t"), is_stored(warehouse)) == (["x"], False)

    @pytest.mark.parametrize(
        ("shared", "own", "column"),
        [
            ([hashed("a")], [hashed("a")], "a"),
            ([hashed("a"), hashed("A")], [], "a"),
            ([hashed("a")], [hashed("a", when=[{"field": "id", "equals": 1}])], "a"),
            ([*mask("a")["transforms"]], [hashed("a")], "a"),
            ([hashed("a")], [rename("a", "b"), hashed("b")], "b"),
            ([hashed("a")], [rename("a", "b")], "b"),
            ([hashed("b")], [rename("a", "b")], "b"),
            ([rename("a", "b"), hashed("b")], [rename("a", "b")], "b"),
            ([rename("a", "b"), hashed("b")], [rename("a", "b"), hashed("b")], "b"),
        ],
    )
    def test_a_field_is_masked_once(self, warehouse, shared, own, column):
        given = sends(a=SECRET) + sends("other", **{shared[0]["field"]: "x"})
        assert warehouse.load(given, transforms=shared, streams={"t": {"transforms": own}}).exit == 0
        assert warehouse.column(f"select {column} from t") == [HASHED]

    def test_a_streams_mask_with_a_condition_leaves_the_sources(self, warehouse):
        own = mask("a", when=[{"field": "id", "equals": 2}])
        warehouse.load(sends(a=SECRET), transforms=[hashed("a")], streams={"t": own})
        assert warehouse.column("select a from t") == [HASHED]

    def test_a_repeated_drop_frees_its_name_for_a_rename(self, warehouse):
        steps = [{"field": "b", "type": "DROP"}, rename("a", "b")]
        warehouse.load(sends(a="kept", b=SECRET), transforms=steps, streams={"t": {"transforms": steps}})
        assert warehouse.rows("VALUES t") == [["1", "kept"]]

    def test_a_name_that_was_hashed_is_hashed_again_for_a_new_value(self, warehouse):
        steps = [hashed("a"), rename("a", "c"), rename("b", "a"), hashed("a")]
        warehouse.load(sends(a=SECRET, b=SECRET), transforms=steps)
        assert warehouse.rows("select a, c from t") == [[HASHED, HASHED]]

    def test_two_spellings_are_not_masked_in_two_ways(self, warehouse):
        stopped(warehouse.load(sends(a="x"), transforms=[hashed("A"), *mask("a")["transforms"]]), "two ways")

    def test_an_excluded_field_names_no_table(self, warehouse):
        stopped(warehouse.load(sends(kind=SECRET), route={"table": "t_{kind}"}, **exclude("kind")), "routed by `kind`")

    def test_hash_needs_a_key_or_false(self, warehouse):
        stopped(warehouse.load(sends(a=SECRET), transforms=[{"field": "a", "type": "HASH"}]), "`key`", "key: false")
        stopped(warehouse.load(sends(a=SECRET), transforms=[hashed("a", key=True)]), "must be a secret")

    @pytest.mark.parametrize("value", ["W", "Wu"])
    def test_hash_skip_first_keeps_no_whole_value(self, warehouse, value):
        warehouse.load(sends(a=value), transforms=[hashed("a", type="HASH-SKIP-FIRST-2")])
        assert warehouse.column("select a from t") == [hashlib.sha256(value.encode()).hexdigest()]

    def test_a_rename_fills_a_gap_and_overwrites_nothing(self, warehouse):
        pairs = [("a", None), (None, "b"), ("c", "c")]
        given = "".join(sends(id=id, old=old, new=new) for id, (old, new) in enumerate(pairs))
        warehouse.load(given, transforms=[rename("old", "new")])
        stopped(warehouse.load(sends(old=SECRET, new="b"), transforms=[rename("old", "new")]), "RENAME", "`new`")
        assert warehouse.column("select new from t order by id") == ["a", "b", "c"]

    @pytest.mark.parametrize("excluded", ["a", "a.pin", "a.*", "A"])
    def test_a_rename_does_not_carry_a_field_past_exclude(self, warehouse, excluded):
        stopped(warehouse.load(sends(a={"pin": SECRET}), transforms=[rename("a", "b")], **exclude(excluded)), "DROP")


class TestSpellings:
    @either_way
    @pytest.mark.parametrize("schema", [True, False])
    @pytest.mark.parametrize("spelt", ["HomeEmail", "HOME_EMAIL", "home e-mail", " homeEmail "])
    def test_a_name_is_hidden_however_it_is_spelt(self, warehouse, hide, schema, spelt):
        outcome = warehouse.load(sends(schema=schema, town="Ely", **{spelt: SECRET}), **hide("home_email"))
        assert (outcome.exit, is_stored(warehouse), is_stored(warehouse, "Ely")) == (0, False, True)

    @either_way
    @pytest.mark.parametrize(
        "fields", [{"Card": {"PIN": SECRET}}, {"card__pin": SECRET}, {"card": json.dumps({"pin": SECRET})}], ids=str
    )
    def test_so_is_a_nested_one(self, warehouse, hide, fields):
        warehouse.load(sends(schema=False, card={"pin": "x"}), **hide("card.pin"))
        assert warehouse.load(sends(schema=False, **fields), **hide("card.pin")).exit == 0
        assert not is_stored(warehouse)

    @either_way
    def test_so_are_the_flattened_fields_of_an_object(self, warehouse, hide):
        warehouse.load(sends(card="x", card__pin=SECRET, card__c="own"), **hide("card"))
        assert (is_stored(warehouse), warehouse.column("select card__c from t")) == (False, ["own"])

    @pytest.mark.parametrize(
        "text", [f'{{"pin": "{SECRET}', str({"pin": SECRET}), json.dumps(json.dumps({"pin": SECRET}))]
    )
    def test_an_object_as_text_that_cannot_be_searched_becomes_null(self, warehouse, text):
        outcome = warehouse.load(sends(card=text) + sends(id=2, card="a visa"), **exclude("card.pin"))
        assert warehouse.column("select card from t order by id") == [None, "a visa"]
        assert "became null: 1" in outcome.said

    def test_an_entry_of_a_map_is_excluded(self, warehouse):
        given = f'RECORD t {{"card":{{"pin":1}}}}\nRECORD t {{"card":[["pin","{SECRET}"],["kind","visa"]]}}'
        warehouse.load(given, **exclude("card.pin"))
        assert (is_stored(warehouse), is_stored(warehouse, "visa")) == (False, True)

    def test_the_old_name_of_a_renamed_field_is_masked_in_another_spelling(self, warehouse):
        warehouse.load(sends(a="x") + sends(id=2, A=SECRET), transforms=[rename("a", "b"), hashed("b")])
        assert (is_stored(warehouse), is_stored(warehouse, HASHED)) == (False, True)

    def test_a_copy_of_a_messages_key_is_masked_as_the_record_is(self, warehouse):
        batch = batch_of("t", [{"id": 1, "email": SECRET}], message=[{"key": {"email": SECRET}}])
        steps = [hashed("email"), {"field": "copy", "type": "SET", "from": "key"}]
        warehouse.run([batch], transforms=steps)
        assert warehouse.rows("select email, copy->>'email' from t") == [[HASHED, HASHED]]

    def test_fields_that_only_look_alike_stay(self, warehouse):
        given = sends(user_id="x", _key="a", key="x", user={"id": "b"}, paid="c", **{"key %": "d"})
        warehouse.load(given, **exclude("key", "*r_id"))
        assert warehouse.rows("COLUMNS t") == ["_key", "id", "key", "paid", "user"]
        assert warehouse.column("select user.id from t") == ["b"]

    @pytest.mark.parametrize("schema", [True, False])
    def test_exclude_takes_globs(self, warehouse, schema):
        fields = {"passwordHash": SECRET, "auth": [{"AccessToken": SECRET, "kind": "jwt"}], "Weight [kg]": SECRET}
        warehouse.load(sends(schema=schema, **fields), **exclude("password*", "*_token", "Weight [kg]", "later*"))
        assert (is_stored(warehouse), is_stored(warehouse, "jwt")) == (False, True)
        assert warehouse.rows("COLUMNS t") == ["auth", "id"]

    def test_a_glob_leaves_the_mark_of_a_delete(self, warehouse):
        gone = sends(schema=False, _sdc_deleted_at="2025-01-01T00:00:00Z")
        warehouse.load(sends(born_at=SECRET) + gone, **exclude("*_at"))
        assert warehouse.column("select _sdc_deleted_at is not null from t") == [True]


class TestRenamedFields:
    @either_way
    @pytest.mark.parametrize("schemas", [(True, True), (True, False), (False, False)])
    @pytest.mark.parametrize("in_one_run", [True, False])
    def test_a_field_that_takes_a_hidden_ones_place_waits_for_an_answer(self, warehouse, hide, schemas, in_one_run):
        first, renamed = sends(schema=schemas[0], email="x"), sends(id=2, schema=schemas[1], contact=SECRET)
        config = hide("email") | {"checkpoint": {"rows": 1}}
        if not in_one_run:
            warehouse.load(first, **config)
        for _ in range(2):
            outcome = warehouse.load(first * in_one_run + renamed + 'STATE {"at":2}', **config)
            stopped(outcome, "`email`", 'not_hidden: ["contact"]')
            assert (outcome.states, is_stored(warehouse)) == ([], False)

    @pytest.mark.parametrize(("answer", "is_loaded"), [(exclude("email", "b"), False), ({"not_hidden": ["b"]}, True)])
    def test_one_answer_settles_it(self, warehouse, answer, is_loaded):
        warehouse.load(sends(email="x"), **exclude("email"))
        assert warehouse.load(sends(b=SECRET), **exclude("email") | answer).exit == 0
        assert is_stored(warehouse) == is_loaded
        later = sends(b=SECRET, c="new")
        assert warehouse.load(later, **exclude("email") | answer).exit == 0
        assert warehouse.column("select c from t") == ["new"]

    def test_the_old_name_does_not_come_back_clear_once_the_new_one_has_its_place(self, warehouse):
        warehouse.load(sends(email="x"), **exclude("email"))
        both = sends(id=2, email=SECRET) + sends(id=3, contact=SECRET)
        stopped(warehouse.load(both, **exclude("contact")), "Hide both")
        assert warehouse.load(sends(id=3, contact=SECRET), **exclude("contact")).exit == 0
        stopped(warehouse.load(sends(id=2, email=SECRET), **exclude("contact")), "Hide both")
        assert warehouse.load(both, **exclude("email", "contact")).exit == 0
        assert not is_stored(warehouse)

    @pytest.mark.parametrize(("name", "exit"), [("coupon", 0), ("email_address", 2)])
    def test_a_hidden_field_that_comes_again_has_not_vanished_unless_the_names_are_alike(self, warehouse, name, exit):
        with_email = sends(schema=False, email="x")
        warehouse.load(with_email, **exclude("email"))
        given = with_email + sends(id=2, schema=False, **{name: "x"}) + with_email
        assert warehouse.load(given, **exclude("email")).exit == exit

    @pytest.mark.parametrize(("files", "exit"), [("aaa", 0), ("aab", 0), ("abb", 0), ("abc", 2)])
    def test_in_files_it_must_be_missing_from_the_new_fields_whole_file(self, warehouse, files, exit):
        records = zip(files, ["email", "coupon", "email"], strict=True)
        given = "".join(sends(schema=False, _sdc_source_file=file, **{name: "x"}) for file, name in records)
        assert warehouse.load(given, **exclude("email")).exit == exit

    def test_each_of_two_needs_its_answer(self, warehouse):
        warehouse.load(sends(a="x", b="x"), **exclude("a", "b"))
        stopped(warehouse.load(sends(c="x", d=SECRET), **exclude("a", "b", "c")), 'not_hidden: ["d"]')

    def test_the_new_field_may_come_a_run_after_the_old_one_went(self, warehouse):
        warehouse.load(sends(password_hash="x"), **exclude("password*"))
        assert warehouse.load(sends(), **exclude("password*")).exit == 0
        stopped(warehouse.load(sends(digest=SECRET), **exclude("password*")), "`password_hash`", "`digest`")

    @either_way
    @pytest.mark.parametrize("schema", [True, False])
    @pytest.mark.parametrize("fields", [{"card": {"code": SECRET}}, {"payment": {"pin": SECRET}}], ids=str)
    def test_a_nested_field_or_its_object_may_be_renamed(self, warehouse, hide, schema, fields):
        warehouse.load(sends(schema=schema, card={"pin": "x"}), **hide("card.pin"))
        stopped(warehouse.load(sends(schema=schema, **fields), **hide("card.pin")), "`card.pin`")

    def test_so_may_one_in_parsed_text(self, warehouse):
        steps = [{"field": "card", "type": "PARSE-JSON"}, hashed("card.pin")]
        assert warehouse.load(sends(card='{"pin":1}'), transforms=steps).exit == 0
        stopped(warehouse.load(sends(card=json.dumps({"code": SECRET})), transforms=steps), "`card.code`")

    @either_way
    def test_a_new_field_beside_the_hidden_one_is_loaded(self, warehouse, hide):
        sparse = sends(schema=False, email="x") + sends(id=2, schema=False, sku="a") + sends(schema=False, email="x")
        assert warehouse.load(sparse, **hide("email")).exit == 0
        later = sends(id=3, schema=False, town="Ely") + sends(id=4, schema=False, email="x", town="Rye")
        assert warehouse.load(later, **hide("email")).exit == 0
        assert warehouse.load(sends(id=5, email=None, zip="1"), **hide("email")).exit == 0
        assert warehouse.rows("select count(sku), count(town), count(zip) from t") == [[1, 2, 1]]

    @pytest.mark.parametrize(("mode", "exit"), [("freeze-and-discard", 2), ("freeze-and-raise", 3)])
    def test_its_value_is_no_bad_record_either(self, warehouse, mode, exit):
        warehouse.load(sends(email="x"), contract=mode, **mask("email"))
        outcome = warehouse.load(sends(contact=SECRET), contract=mode, **mask("email"))
        assert (outcome.exit, SECRET in outcome.said, is_stored(warehouse)) == (exit, False, False)

    @either_way
    @pytest.mark.parametrize("was_loaded", [True, False])
    def test_neither_discovery_nor_a_refresh_is_an_answer(self, source, warehouse, hide, was_loaded):
        catalog(source, t=["email"], staff=["email"])
        if was_loaded:
            source.sync(sends(), **hide("email"))
        for full_refresh in (False, True):
            report = source.sync(sends(contact=SECRET), full_refresh=full_refresh, **hide("email"))
            assert (report.error.exit_code, is_stored(warehouse)) == (2, False)
            catalog(source, t=["contact"], staff=["email"])

    def test_a_catalog_with_both_shows_that_an_excluded_field_is_still_there(self, source, warehouse):
        catalog(source, t=["email"])
        source.sync(sends(), **exclude("email"))
        assert "tapgate discover" in str(source.sync(sends(town="Ely"), **exclude("email")).error)
        catalog(source, t=["email", "town"])
        source.sync(sends(town="Ely"), **exclude("email"))
        assert warehouse.column("select town from t") == ["Ely"]

    def test_a_failed_tap_commits_no_field_in_doubt(self, source, warehouse):
        catalog(source, t=["email"])
        source.sync(sends(contact=SECRET) + 'STATE {"at":1}', exit=1, **mask("email"))
        assert not is_stored(warehouse)


class TestNamesThatMatchNothing:
    @either_way
    @pytest.mark.parametrize("schema", [True, False])
    @pytest.mark.parametrize("place", [lambda given: given, lambda given: {"streams": {"t": given}}])
    def test_a_misspelt_field_stops_a_load(self, warehouse, hide, schema, place):
        given = sends(schema=schema, email=SECRET) + 'STATE {"at":1}'
        stopped(warehouse.load(given, checkpoint={"rows": 1}, **place(hide("emial"))), "Did you mean `email`")
        assert not is_stored(warehouse)
        assert warehouse.load(given, **place(hide("email"))).exit == 0

    def test_a_sources_mask_needs_one_stream_once(self, warehouse):
        given = sends("orders") + 'STATE {"at":1}\n' + sends(email=SECRET)
        assert warehouse.load(given, checkpoint={"rows": 1}, **exclude("email")).exit == 0
        assert warehouse.load(sends("orders", id=2), **exclude("email")).exit == 0
        assert warehouse.column("select id from orders order by id") == [1, 2]

    def test_a_field_that_is_yet_to_come_is_declared_under_columns(self, warehouse):
        outcome = warehouse.load(sends(schema=False), columns={"email": "text"}, **mask("email"))
        assert (outcome.exit, "`columns`" in outcome.said) == (0, False)

    @pytest.mark.parametrize(("field", "exit"), [("card.ssn", 0), ("card.nubmer", 2), ("crad.number", 2)])
    def test_a_free_form_object_may_lack_it_unless_it_looks_misspelt(self, warehouse, field, exit):
        assert warehouse.load(sends(schema=False, card={"number": "1"}), **mask(field)).exit == exit

    @pytest.mark.parametrize(("field", "fails"), [("ssn", False), ("emial", True), ("mail", True)])
    def test_so_may_a_stream_whose_catalog_lists_no_fields(self, source, field, fails):
        source.entries = [entry("t") | {"schema": {"type": "object"}}]
        assert bool(source.sync(sends(schema=False, email="x"), **mask(field)).error) == fails

    def test_a_misspelt_stream_stops_a_load(self, warehouse):
        config = {"streams": {"buyres": mask("email"), "buyers": {}}}
        stopped(warehouse.load(sends("buyers", email=SECRET), **config), "'buyres'", "Did you mean `buyers`")
        assert not is_stored(warehouse)

    @pytest.mark.parametrize(
        "state", [{"t": {"email": SECRET}}, {"bookmarks": {"logins": {"partitions": [{"context": {"email": SECRET}}]}}}]
    )
    def test_so_does_a_hidden_field_elsewhere_in_the_state(self, warehouse, state):
        given = f"{sends(email=SECRET)}{sends('logins')}STATE {json.dumps(state)}"
        stopped(warehouse.load(given, **exclude("email")), "bookmark")

    def test_a_hidden_replication_key_stops_a_load(self, warehouse):
        of_key = {"replication_key": "email", "replication_key_value": SECRET}
        for bookmark in (of_key, {"email": SECRET}, {"partitions": [{"context": {"email": SECRET}}]}):
            state = f"STATE {json.dumps({'bookmarks': {'t': bookmark}})}"
            stopped(warehouse.load(sends(email=SECRET) + state, **mask("email")), "bookmark")
        assert not is_stored(warehouse)
        assert warehouse.load(sends(email=SECRET) + state, not_hidden=["bookmarks.email"], **mask("email")).exit == 0


class TestRenamedStreams:
    def test_a_load_asks_about_a_new_stream_in_a_masked_ones_place(self, warehouse):
        streams = {"buyers": mask("email")}
        warehouse.load(sends("buyers", email="x"), streams=streams)
        stopped(warehouse.load(sends("clients", mail=SECRET), streams=streams), "'clients' may be 'buyers'")
        assert not is_stored(warehouse)
        assert warehouse.load(sends("clients", mail=SECRET), streams=streams | {"clients": {}}).exit == 0

    @pytest.mark.parametrize(
        "script", [sends("clients", mail=SECRET), sends("buyers", email="x") + sends("clients", Email=SECRET)]
    )
    def test_an_alias_or_a_copy_does_not_escape_a_streams_masks(self, source, warehouse, script):
        catalog(source, buyers=["email"])
        assert "'clients' may be 'buyers'" in str(source.sync(script, streams={"buyers": mask("email")}).error)
        assert not is_stored(warehouse)

    def test_a_later_copy_of_a_masked_stream_is_asked_about_even_after_discovery(self, source, warehouse):
        streams = {"buyers": exclude("email")}
        catalog(source, buyers=["email", "town"], staff=["email", "town"])
        assert not source.sync(sends("buyers") + sends("staff", email="x"), streams=streams).error
        catalog(source, buyers=["email", "town"], leads=["email", "score"], buyers_old=["email", "town", "zip"])
        script = sends("buyers") + sends("leads", email="x") + sends("buyers_old", email=SECRET)
        assert "'buyers_old' may be 'buyers'" in str(source.sync(script, streams=streams).error)
        assert not is_stored(warehouse)
        assert not source.sync(script, streams=streams | {"buyers_old": {}}).error

    def test_a_masked_stream_may_be_quiet_where_the_others_are_named(self, warehouse):
        assert warehouse.load(sends("orders"), streams={"buyers": mask("email"), "orders": {}}).exit == 0

    def test_another_stream_that_the_catalog_lacks_is_loaded(self, source, warehouse):
        catalog(source, buyers=["email"])
        source.sync(sends("buyers", email="x") + sends("notes"), streams={"buyers": mask("email")})
        assert warehouse.rows("TABLES") == ["buyers", "notes"]

    def test_select_is_an_allow_list_and_holds_back_what_it_skips(self, source, warehouse):
        catalog(source, plans=[])
        state = {"bookmarks": {"plans": 1, "salaries": 1, "the tap's own": 1}}
        source.sync(sends("plans") + sends("salaries", name=SECRET) + f"STATE {json.dumps(state)}", patterns=["plans"])
        assert (is_stored(warehouse), list(source.state["bookmarks"])) == (False, ["plans", "the tap's own"])

    def test_a_selected_stream_is_not_skipped_under_its_alias(self, source):
        catalog(source, plans=[])
        script = sends("tariffs") + 'STATE {"bookmarks":{"plans":1}}'
        assert "nothing of 'plans'" in str(source.sync(script, patterns=["plans"]).error)
        assert source.state is None
        assert not source.sync(script, patterns=["plans", "!tariffs"]).error

    @pytest.mark.parametrize(
        ("pattern", "advice"),
        [("!*.password*", '["password*"]` on the source'), ("!T.pin", "`streams.t`"), ("!t.*", 'Write "!t"')],
    )
    def test_a_field_pattern_in_select_is_refused(self, source, pattern, advice):
        catalog(source, t=["password_hash"], **{"db.password_resets": []})
        with pytest.raises(ConfigError) as refusal:
            source.sync(sends(), patterns=["*", pattern])
        assert advice in str(refusal.value)
        assert not source.sync(sends(), patterns=["*", "!*[.]password*", "!db.tmp_*"]).error


class TestUnreadableText:
    @either_way
    def test_a_cut_line_is_not_kept(self, warehouse, hide):
        cut = f'{{"type":"RECORD","stream":"t","record":{{"id":2,"pin":"{SECRET}","town":"E\n'
        warehouse.load(cut + sends(pin="x"), **hide("pin"))
        assert (warehouse.column("select reason from bad"), is_stored(warehouse)) == (["malformed"], False)

    @pytest.mark.parametrize(
        "line",
        [
            f"INFO row {{'id': 1, 'Email': '{SECRET}'}}",
            f"ERROR Key (email)=({SECRET}) exists",
            f'WARNING got "{{\\"api_token\\": \\"{SECRET}\\"}}"',
            f"12:00 DEBUG sent\n  {SECRET}",
            f"ERROR On instance['email']:\n    '{SECRET}'",
        ],
    )
    def test_a_taps_log_is_cut_where_it_may_show_one(self, source, line):
        catalog(source, t=["email"])
        source.log = f"{line}\nERROR no route to the host\n"
        error = str(source.sync(sends(), exit=1, **exclude("email", "*_token")).error)
        assert SECRET not in error + str(source.told.heard)
        assert line[:4] in error and "no route to the host" in error


class TestStoredBefore:
    @either_way
    def test_bad_records_are_masked_once_and_still_replay(self, warehouse, hide):
        config = {"contract": "freeze-and-discard"}
        schema = 'SCHEMA t ["id"] {"id":{"type":"integer"},"pin":{"type":"string","maxLength":3}}\n'
        warehouse.load(f'{schema}RECORD t {{"id":1,"pin":"{SECRET}"}}\n{SECRET}', **config)
        config |= {"transforms": [hashed("pin")]} if hide is mask else exclude("pin")
        for _ in range(2):
            assert warehouse.load(schema, **config).exit == 0
        assert not is_stored(warehouse)
        assert warehouse.replay(**config).streams["t"].replayed == 1
        assert warehouse.column("select pin from t") == [HASHED if hide is mask else None]

    def test_a_record_that_stopped_a_run_is_not_masked_twice(self, warehouse):
        config = {"contract": "freeze-and-raise", "transforms": [hashed("pin")]}
        schema = 'SCHEMA t ["id"] {"id":{"type":"integer"},"pin":{"type":"string"},"n":{"type":"integer"}}\n'
        assert warehouse.load(f'{schema}RECORD t {{"id":1,"pin":"{SECRET}","n":"x"}}', **config).exit == 3
        assert warehouse.load(schema, **config).exit == 0
        assert warehouse.column("select record->>'pin' from bad") == [HASHED]

    def test_a_mask_that_was_lifted_for_a_while_must_be_caught_up(self, warehouse):
        for config in (mask("pin"), {}):
            assert warehouse.load(sends(pin=SECRET), **config).exit == 0
        stopped(warehouse.load(sends(id=2, pin="x"), **mask("pin")), "t.pin")

    def test_another_key_for_a_hash_is_another_mask(self, warehouse):
        warehouse.load(sends(pin=SECRET) + f'RECORD t {{"id":null,"pin":"{SECRET}"}}', transforms=[hashed("pin")])
        keyed = [hashed("pin", key="pepper")]
        stopped(warehouse.load(sends(id=2, pin="x"), transforms=keyed), "t.pin")
        assert warehouse.load(sends(pin=SECRET), transforms=keyed, write="replace").exit == 0
        assert not is_stored(warehouse, HASHED)

    def test_values_that_the_user_has_cleared_let_the_run_go_on(self, warehouse):
        warehouse.load(sends(pin=SECRET))
        stopped(warehouse.load(sends(id=2, pin="x"), **mask("pin")), "set those values to null")
        warehouse.execute("update raw.t set pin = null")
        for id in (2, 3):
            assert warehouse.load(sends(id=id, pin="x"), **mask("pin")).exit == 0
        assert warehouse.column("select pin from t order by id") == [None, "hidden", "hidden"]

    def test_streams_are_refreshed_one_at_a_time(self, source, warehouse):
        catalog(source, a=["pin"], b=["pin"])
        script = sends("a", pin=SECRET) + sends("b", pin=SECRET) + 'STATE {"bookmarks":{}}'
        source.sync(script)
        assert source.sync(script, only=["a"], full_refresh=True, exit=1, **mask("pin")).error
        for stream in "ab":
            with pytest.raises(ConfigError, match=rf"{stream}\.pin.*--full-refresh"):
                source.sync(script, **mask("pin"))
            assert not source.sync(script, only=[stream], full_refresh=True, **mask("pin")).error
        assert (source.sync(script, **mask("pin")).error, is_stored(warehouse)) == (None, False)

    def test_a_table_that_the_run_leaves_as_it_is_counts_too(self, source):
        catalog(source, a=["pin"], b=["pin"])
        source.sync(sends("a", pin="x") + sends("b", pin=SECRET))
        for config in ({"patterns": ["a"]}, {"streams": {"b": {"table": "c"}}}):
            with pytest.raises(ConfigError, match=r"b\.pin. This run no longer loads there"):
                source.sync(sends("a", pin="x"), full_refresh=True, **mask("pin"), **config)
        assert "b.pin" in str(source.sync(sends("a", pin="x"), full_refresh=True, **mask("pin")).error)

    @pytest.mark.parametrize(
        ("rows", "since", "transform", "exit"),
        [
            (sends(pin=HASHED), 1, hashed("pin"), 0),
            (sends(pin=SECRET) + sends(id=2, pin=HASHED), 2, hashed("pin"), 2),
            (sends(pin=HASHED, Pin=SECRET), 1, hashed("pin"), 2),
            (sends(pin=SECRET), 1, hashed("pin"), 2),
            (sends(pin=SECRET), 1, hashed("pin", when=[{"field": "id", "equals": 2}]), 0),
            (sends(pin="hidden"), 1, {"field": "pin", "type": "MASK-HIDDEN"}, 0),
            (sends(pin="h*****2"), 1, {"field": "pin", "type": "MASK-STRING-SKIP-ENDS-1"}, 0),
            (sends(pin="2020-01-01"), 1, {"field": "pin", "type": "MASK-DATE"}, 0),
            (sends(pin=0), 1, {"field": "pin", "type": "MASK-NUMBER"}, 0),
            (sends(pin=f"Wu{HASHED}"), 1, hashed("pin", type="HASH-SKIP-FIRST-2"), 0),
            (sends(pin=f"Wu{hashlib.sha256().hexdigest()}"), 1, hashed("pin", type="HASH-SKIP-FIRST-2"), 2),
        ],
        ids=lambda value: value["type"] if isinstance(value, dict) else str(value)[-16:].strip(),
    )
    def test_masks_of_the_first_release_go_on_unless_they_let_a_value_in(self, warehouse, rows, since, transform, exit):
        warehouse.load(rows + f'RECORD t {{"id":null,"pin":"{HASHED}"}}')
        facts = json.dumps({"settled": True, "masks": {"t": {"pin": since}}})
        warehouse.execute(f"update raw._tapgate_state set facts = '{facts}'")
        assert warehouse.load(sends(id=3, pin="x"), transforms=[transform]).exit == exit
        assert warehouse.column("select record->>'pin' from bad") == [HASHED]
