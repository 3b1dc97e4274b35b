"""Loading under a contract file."""

CONTRACT = """
    version: 1
    tables:
      t:
        keys: [id]
        schema:
          type: object
          properties:
            id: {type: integer}
            price: {type: [number, "null"], format: "decimal(10,2)"}
            size: {type: [string, "null"], enum: [S, M, null]}
            place: {type: [object, "null"], properties: {city: {type: [string, "null"]}}}
"""
LOOSE = """SCHEMA t ["id"] {"id":{"type":"integer"},"price":{"type":"number"},"size":{"type":"string","maxLength":0},
"place":{"type":"object","properties":{"city":{"type":"string"},"zip":{"type":"string"}}},"note":{"type":"string"}}
""".replace("},\n", "},")
RECORDS = """RECORD t {"id":1,"price":1.10,"size":"S","place":{"city":"Oslo"}}
RECORD t {"id":2,"size":"XL"}
RECORD t {"id":3,"price":1.234}
RECORD t {"id":4,"note":"new"}
RECORD t {"id":5,"place":{"zip":"0150"}}
"""
BAD = "select field, reason from bad where status = 'kept' order by _tapgate_sequence"
REFUSED = [["size", "rules"], ["price", "types"], ["note", "columns"], ["place.zip", "columns"]]


def test_it_holds_from_the_first_record_and_the_taps_rules_do_not(warehouse):
    warehouse.agree(CONTRACT)
    warehouse.load(LOOSE + RECORDS + 'RECORD other {"a":1}')
    assert warehouse.rows("select id, price, typeof(price), place from t") == [
        [1, "1.1", "DECIMAL(10,2)", {"city": "Oslo"}]
    ]
    assert warehouse.rows(BAD) == [*REFUSED, [None, "tables"]]
    assert warehouse.rows("TABLES") == ["t"]


def test_a_change_of_its_keys_is_to_be_undone_in_it(warehouse):
    warehouse.agree(CONTRACT)
    warehouse.load(LOOSE + RECORDS)
    warehouse.agree(CONTRACT.replace("keys: [id]", "keys: [size]"))
    assert 'Set `keys: ["id"]` on its table in the contract file' in warehouse.load(LOOSE + RECORDS).said


def test_it_holds_without_any_schema_message(warehouse):
    warehouse.agree(CONTRACT)
    warehouse.load(RECORDS)
    assert warehouse.rows(BAD) == REFUSED


def test_a_stored_column_that_it_lacks_is_unknown(warehouse):
    warehouse.load(LOOSE + 'RECORD t {"id":9,"note":"old","place":{"zip":"1"}}\nRECORD other {"a":1}')
    warehouse.agree(CONTRACT)
    said = warehouse.load(LOOSE + RECORDS + 'RECORD other {"a":2}').said
    assert warehouse.rows(BAD) == [REFUSED[0], *REFUSED[2:], [None, "tables"]]
    assert warehouse.rows("select id, note, place.zip from t order by id") == [
        [1, None, None],
        [3, None, None],
        [9, "old", "1"],
    ]
    assert "price stays double, though the contract file says decimal(10,2)" in said


def test_evolving_columns_take_the_taps_types_for_what_it_lacks(warehouse):
    warehouse.agree(CONTRACT + "    contract: {columns: evolve}")
    warehouse.load(LOOSE + RECORDS)
    assert warehouse.rows(BAD) == REFUSED[:2]
    assert warehouse.rows("select id, note, place.zip from t where id > 1 order by id") == [
        [4, "new", None],
        [5, None, "0150"],
    ]


def test_an_edit_lets_records_come_back(warehouse):
    warehouse.agree(CONTRACT)
    warehouse.load(LOOSE + RECORDS)
    warehouse.agree(CONTRACT.replace("[S, M,", "[S, M, XL,") + "            note: {type: string}")
    warehouse.replay()
    assert warehouse.column("select id from t order by id") == [1, 2, 4]
    assert warehouse.rows(BAD) == [REFUSED[1], REFUSED[3]]


def test_a_child_table_that_it_lacks_is_new(warehouse):
    warehouse.agree(CONTRACT + "    contract: {columns: evolve}")
    items = '"items":{"type":"array","items":{"type":"object","properties":{"sku":{"type":"string"}}}}'
    run = f'SCHEMA t ["id"] {{{items}}}\nRECORD t {{"id":1,"items":[{{"sku":"a"}}]}}\nRECORD t {{"id":2,"items":[]}}'
    warehouse.load(run, nesting="tables")
    assert warehouse.rows(BAD) == [["items", "tables"]]
    assert (warehouse.rows("TABLES"), warehouse.column("select id from t")) == (["t"], [2])


def test_copies_of_a_replaced_table_that_it_lacked_are_not_added_up(warehouse):
    snapshot = 'SCHEMA u [] {"id":{"type":"integer"}}\nRECORD u {"id":1}'
    warehouse.agree(CONTRACT)
    warehouse.load(snapshot, write="replace")
    warehouse.load(snapshot, write="replace")
    warehouse.agree(CONTRACT + "      u: {schema: {type: object, properties: {id: {type: integer}}}}\n")
    assert warehouse.replay(write="replace").streams["u"].left.total() == 2
    warehouse.load(snapshot, write="replace")
    assert (warehouse.column("select id from u"), warehouse.rows(BAD)) == ([1], [])
