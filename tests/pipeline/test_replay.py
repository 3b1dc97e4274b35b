import pytest

from tapgate.core.bad_records import BadRecordFilter
from tapgate.core.errors import DestinationError
from tapgate.destinations.sql import own_tables

KEYED = 'SCHEMA t ["id"] {"id":{"type":"integer"},"n":{"type":"integer","maximum":9},"s":{"type":"string"}}\n'
KEYLESS = KEYED.replace('["id"]', "[]")
DISCARD, TRIM = {"contract": "freeze-and-discard"}, {"contract": "freeze-and-trim"}
ROWS, STATUSES = "select id, n from t order by all", "select status from bad order by _tapgate_sequence"


@pytest.mark.parametrize("schema", [KEYED, KEYLESS])
def test_a_record_comes_back_once(warehouse, schema):
    warehouse.load(schema + 'RECORD t {"id":1,"n":1}\nRECORD t {"id":2,"n":20}\nSTATE {"at":2}', **DISCARD)
    assert warehouse.replay(**DISCARD).streams["t"].refused == 1
    assert warehouse.replay(dry_run=True).streams["t"].replayed == 1
    assert (warehouse.rows(ROWS), warehouse.column(STATUSES)) == ([[1, 1]], ["kept"])

    assert warehouse.replay().streams["t"].replayed == 1
    assert warehouse.replay().streams == {}
    assert (warehouse.rows(ROWS), warehouse.column(STATUSES)) == ([[1, 1], [2, 20]], ["replayed"])
    assert warehouse.column("select state from _tapgate_state") == ['{"at":2}']


@pytest.mark.parametrize(
    ("later", "config", "rows"),
    [
        ('RECORD t {"id":1,"n":2}', {}, [[1, 2]]),
        ('RECORD t {"id":1,"_sdc_deleted_at":"2024-01-01"}', {"deletes": "hard"}, []),
        ('RECORD t {"id":2,"n":2}', {"write": "replace"}, [[2, 2]]),
        ('RECORD t {"id":2,"n":2} {"version":5}\nACTIVATE t 5', {"deletes": "hard"}, [[2, 2]]),
    ],
)
def test_never_over_newer_data(warehouse, later, config, rows):
    warehouse.load(KEYED + 'RECORD t {"id":1,"n":20}', **DISCARD)
    warehouse.load(KEYED + later, **DISCARD, **config)
    warehouse.replay(**config)
    assert (warehouse.rows(ROWS), warehouse.column(STATUSES)) == (rows, ["superseded"])


def test_never_over_a_row_that_was_appended_since(warehouse):
    warehouse.load(KEYED + 'RECORD t {"id":1,"n":20}\nRECORD t {"id":1,"n":2}', write="append", **DISCARD)
    assert warehouse.replay().streams["t"].superseded == 1
    assert warehouse.rows(ROWS) == [[1, 2]]


@pytest.mark.parametrize(
    ("declared", "bad", "good"),
    [
        ('{"type":"integer"}', '"1"', "1"),
        ('{"type":"number"}', '"1.5"', "1.5"),
        ('{"type":"string"}', "1", '"1"'),
        ('{"type":"boolean"}', '"true"', "true"),
    ],
)
def test_a_key_that_could_not_be_read_is_looked_up(warehouse, declared, bad, good):
    schema = f'SCHEMA t ["id"] {{"id":{declared},"n":{{"type":"integer"}}}}\n'
    warehouse.load(schema + f'RECORD t {{"id":{bad},"n":1}}\nRECORD t {{"id":{good},"n":2}}', cast=False)
    warehouse.replay()
    assert (warehouse.column("select n from t"), warehouse.column(STATUSES)) == ([2], ["superseded"])


@pytest.mark.parametrize(("format_", "key"), [("date-time", "2024-01-01T10:00:00Z"), ("date", "2024-01-01")])
def test_a_time_key_is_looked_up(warehouse, format_, key):
    schema = f'SCHEMA t ["id"] {{"id":{{"type":"string","format":"{format_}"}},"n":{{"maximum":9,"type":"integer"}}}}\n'
    run = f'RECORD t {{"id":"{key}","n":20}}\nRECORD t {{"id":"{key}","n":2}}'
    warehouse.load(schema + run, write="append", **DISCARD)
    warehouse.replay()
    assert (warehouse.column("select n from t"), warehouse.column(STATUSES)) == ([2], ["superseded"])


def test_a_key_that_could_not_be_read_does_not_undo_a_hard_delete(warehouse):
    run = 'RECORD t {"id":"1","n":1}\nRECORD t {"id":1,"_sdc_deleted_at":"2024-01-01"}'
    warehouse.load(KEYED + run, cast=False, deletes="hard")
    assert "removed" in next(iter(warehouse.replay(deletes="hard").streams["t"].left))
    assert (warehouse.rows(ROWS), warehouse.column(STATUSES)) == ([], ["kept"])


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_the_later_of_two_wins_in_either_order(warehouse, order):
    warehouse.load(KEYED + 'RECORD t {"id":1,"n":20}\nRECORD t {"id":1,"n":30}', **DISCARD)
    ids = warehouse.column("select id from bad order by _tapgate_sequence")
    for index in order:
        warehouse.replay(BadRecordFilter(ids=[ids[index]]))
    assert warehouse.rows(ROWS) == [[1, 30]]


def test_a_refused_record_is_superseded_by_a_later_one_of_the_same_replay(warehouse):
    warehouse.load(KEYED + 'RECORD t {"id":1,"n":"x"}\nRECORD t {"id":1,"n":30}', **DISCARD)
    counts = warehouse.replay(contract={"types": "freeze-and-discard"}).streams["t"]
    assert (counts.superseded, counts.replayed, counts.refused) == (1, 1, 0)
    assert warehouse.column(STATUSES) == ["superseded", "replayed"]


@pytest.mark.parametrize("missing_fields", ["clear", "keep"])
def test_a_trimmed_row_is_made_whole(warehouse, missing_fields):
    warehouse.load(KEYED + 'RECORD t {"id":1,"n":"x","s":"a"}', missing_fields=missing_fields, **TRIM)
    assert warehouse.replay(missing_fields=missing_fields, **TRIM).load_id is None
    warehouse.replay(missing_fields=missing_fields)
    assert warehouse.rows("select id, n__v_string, s from t") == [[1, "x", "a"]]


def test_a_trimmed_record_without_keys_is_not_appended_again(warehouse):
    warehouse.load(KEYLESS + 'RECORD t {"id":1,"n":"x"}', **DISCARD)
    assert warehouse.replay(**TRIM).streams["t"].trimmed == 1
    assert warehouse.replay().streams["t"].left.total() == 1
    assert warehouse.rows(ROWS) == [[1, None]]
    assert warehouse.rows("select action, status from bad") == [["trimmed", "kept"]]


@pytest.mark.parametrize(
    "config",
    [{"contract": "freeze-and-raise"}, {"write": "replace", "contract": {"rules": "discard_row", "max_bad": 0}}],
)
def test_what_the_source_sends_again_is_not_appended_twice(warehouse, config):
    run = KEYLESS + 'RECORD t {"id":1,"n":20}'
    assert warehouse.load(run, **config).exit == 3
    warehouse.load(run)
    warehouse.replay()
    assert warehouse.rows(ROWS) == [[1, 20]]


def test_a_record_that_stopped_a_run_can_be_merged(warehouse):
    warehouse.load(KEYED + 'RECORD t {"id":1,"n":1}')
    warehouse.load(KEYED + 'RECORD t {"id":1,"n":20}', contract="freeze-and-raise")
    assert warehouse.replay(contract="freeze-and-raise").streams["t"].refused == 1
    warehouse.load(KEYED + 'RECORD t {"id":2,"n":2}')
    warehouse.replay()
    assert warehouse.rows(ROWS) == [[1, 20], [2, 2]]
    assert len(set(warehouse.column("select _tapgate_sequence from t"))) == 2


def test_a_replaced_table_is_added_to(warehouse):
    warehouse.load(KEYLESS + 'RECORD t {"id":1,"n":1}\nRECORD t {"id":2,"n":20}', write="replace", **DISCARD)
    warehouse.replay(write="replace")
    assert warehouse.rows(ROWS) == [[1, 1], [2, 20]]


def test_a_new_column_gets_the_type_that_its_schema_declared(warehouse):
    warehouse.load('SCHEMA t ["id"] {"id":{"type":"integer"}}\nRECORD t {"id":1}')
    later = 'SCHEMA t ["id"] {"id":{"type":"integer"},"on":{"type":"string","format":"date"}}\n'
    warehouse.load(later + 'RECORD t {"id":2,"on":"2024-02-03"}', contract={"columns": "freeze-and-discard"})
    assert warehouse.replay().streams["t"].report.changes == ["added on date"]
    assert warehouse.rows('select typeof("on"), "on" from t where id = 2') == [["DATE", "2024-02-03"]]


def test_lines_come_back_once_they_can_be_read(warehouse):
    long = 'RECORD t {"id":1,"s":"' + "x" * 400 + '"} {"time_extracted":"2024-01-01T00:00:00Z"}'
    warehouse.load(KEYED + long + "\nnot json\nRECORD t [1]", limits={"message_bytes": 300})
    warehouse.execute("""update raw._tapgate_bad_records set record = '{"type":"RECORD","stream":"t","record":{"id":2}}'
        where record = 'not json'""")
    report = warehouse.replay()
    assert warehouse.rows("select id, len(s), year(_sdc_extracted_at) from t order by id") == [
        [1, 400, 2024],
        [2, None, None],
    ]
    assert dict(report.streams["t"].left) == {"it is still not a record": 1}


def test_a_record_keeps_its_version(warehouse):
    warehouse.load(KEYED + 'RECORD t {"id":1,"n":20} {"version":5}\nACTIVATE t 5', **DISCARD)
    warehouse.replay()
    warehouse.load(KEYED + "ACTIVATE t 5")
    assert warehouse.rows("select id, _sdc_deleted_at from t") == [[1, None]]


def test_rows_and_status_commit_together(warehouse, monkeypatch):
    def fail(*_):
        raise DestinationError("gone")

    warehouse.load(KEYED + 'RECORD t {"id":1,"n":20}', **DISCARD)
    monkeypatch.setattr(own_tables, "add_load", fail)
    with pytest.raises(DestinationError):
        warehouse.replay()
    assert (warehouse.rows(ROWS), warehouse.column(STATUSES)) == ([], ["kept"])


def test_more_than_a_batch(warehouse):
    warehouse.load(KEYED + "\n".join(f'RECORD t {{"id":{n % 2500},"n":{n + 10}}}' for n in range(5000)), **DISCARD)
    warehouse.replay()
    assert warehouse.rows("select count(*), min(n) from t") == [[2500, 2510]]


def test_retention_deletes_old_records_and_says_so(warehouse):
    warehouse.load(KEYED + 'RECORD t {"id":1,"n":20}\nRECORD t {"id":2,"n":20}', **DISCARD)
    warehouse.execute("update raw._tapgate_bad_records set rejected_at = now() - interval 8 day where key like '%1%'")
    said = warehouse.load(KEYED, bad_records={"retention_days": 7}).said
    assert "without being replayed: 1" in said
    assert warehouse.column("select key from bad") == ['{"id":2}']
