"""`tapgate contract`, as a user runs it."""

import yaml

from support.harness import ID_AND_AMOUNT, stream

FILE = "contracts/shop.yaml"
TEXT = {"type": ["string", "null"]}


def edit(project, old, new):
    text = (project.path / FILE).read_text()
    assert old in text
    project.write(FILE, text.replace(old, new))


def test_the_file_follows_the_settings_and_is_never_replaced_unasked(project):
    properties = {"secret": TEXT, "note": TEXT | {"description": "Free text"}, "hidden": TEXT, **ID_AND_AMOUNT}
    deselected = {"metadata": [{"breadcrumb": ["properties", "hidden"], "metadata": {"selected": False}}]}
    project.script({"Orders": stream(properties=properties, entry=deselected), "audit": stream()})
    own = {"exclude": ["secret"], "columns": {"amount": "decimal(10,2)"}, "table": "sales"}
    project.configure(select=["!audit"], contract={"types": "freeze-and-raise"}, streams={"Orders": own})

    project.run("contract", "freeze", "shop", "--contract", "rules=evolve,max_bad=1%")
    written = (project.path / FILE).read_text()
    assert written.partition("version: 1\n")[2] == (
        "contract:\n"
        "  tables: freeze-and-discard\n"
        "  columns: freeze-and-discard\n"
        "  types: freeze-and-raise\n"
        "  rules: evolve\n"
        '  max_bad: "1%"\n'
        "\ntables:\n"
        "  sales:\n"
        "    stream: Orders\n"
        "    keys: [id]\n"
        "    schema:\n"
        "      type: object\n"
        "      properties:\n"
        "        id: {type: integer}\n"
        '        amount: {type: [number, "null"], format: "decimal(10,2)", minimum: 0}\n'
        '        note: {type: [string, "null"], description: Free text}\n'
    )

    edit(project, "minimum: 0", "minimun: 1")
    assert "--force" in project.run("contract", "freeze", "shop", exit=2).stderr
    assert "minimun" in (project.path / FILE).read_text()
    assert "Did you mean `minimum`?" in project.run("contract", "diff", "shop", exit=2).stderr
    project.script({"Orders": stream(properties=dict(reversed(properties.items())), entry=deselected)})
    project.run("contract", "freeze", "shop", "--force", "--contract", "rules=evolve,max_bad=1%")
    assert (project.path / FILE).read_text() == written


def test_diff_passes_a_stricter_contract_and_fails_a_breaking_change(project):
    properties = ID_AND_AMOUNT | {"price": {"type": "number"}, "status": TEXT, "note": TEXT}
    project.script({"orders": stream(properties=properties), "refunds": stream()})
    project.configure(streams={"refunds": {"write": "append"}})
    assert "contract freeze shop" in project.run("contract", "diff", "shop", exit=2).stderr
    project.run("contract", "freeze", "shop")
    edit(project, "price: {type: number}", 'price: {type: number, format: "decimal(12,2)"}')
    edit(project, 'status: {type: [string, "null"]}', "status: {type: string, enum: [paid], pattern: '^\\w+$'}")
    edit(project, '        note: {type: [string, "null"]}\n', "")
    project.write("tapgate.yaml", project.file.read_text().replace("warehouse.duckdb", "${UNSET_IN_CI}"))
    assert "1 additive, 4 stricter" in project.run("contract", "diff", "shop").stdout

    project.script({"orders": stream(properties=properties | {"amount": TEXT})})
    said = project.run("contract", "diff", "shop", exit=3).stdout
    assert "breaking  orders.amount: retyped from integer to text\n" in said
    assert "is kept aside (types: freeze-and-discard)" in said
    assert "breaking  refunds: stream removed" in said


def test_a_freeze_of_what_is_stored_refuses_only_what_is_new(project):
    records = [{"id": 1, "amount": 1, "undeclared": "a"}, {"id": 2, "amount": "n/a"}]
    project.script({"orders": stream(records=records)})
    project.configure()
    project.run("sync")
    done = project.run("contract", "freeze", "shop")
    assert "amount has had values that its column cannot hold" in done.stderr
    fields = yaml.safe_load((project.path / FILE).read_text())["tables"]["orders"]["schema"]["properties"]
    assert list(fields) == ["id", "amount", "undeclared"]
    assert "shop matches" in project.run("contract", "diff", "shop").stdout

    records += [{"id": 3, "amount": 3, "undeclared": "b"}, {"id": 4, "amount": 4, "new": 1}]
    project.script({"orders": stream(records=records)})
    project.run("sync")
    assert project.rows("select key, reason from shop._tapgate_bad_records") == [('{"id":4}', "columns")]


def test_a_sample_needs_no_tap(project):
    project.configure(streams={"events": {"keys": ["id"]}})
    project.write("event.json", '{"id": 7}')
    done = project.run("contract", "freeze", "shop", "--from", "event.json", "--stream", "events", "--stdout")
    schema = {"type": "object", "properties": {"id": {"type": "integer"}}}
    assert yaml.safe_load(done.stdout) == {
        "version": 1,
        "contract": "freeze-and-discard",
        "tables": {"events": {"stream": "events", "keys": ["id"], "schema": schema}},
    }
    assert not project.tap_calls()
    assert not (project.path / FILE).exists()


def test_a_routed_table_is_frozen_by_its_name(project):
    project.configure(route={"table": "of_{amount}"})
    project.script({"orders": stream(5), "refunds": stream(5)})
    assert "Sync first" in project.run("contract", "freeze", "shop", exit=2).stderr
    project.run("sync")
    project.run("contract", "freeze", "shop")
    assert "routed: true" in (project.path / "contracts" / "shop.yaml").read_text()
    project.script({"orders": stream(5, 5, 7), "refunds": stream(5)})
    project.run("sync")
    assert project.amounts("shop.of_5") == [5, 5, 5]
    assert project.rows("select reason, table_name from shop._tapgate_bad_records") == [("tables", "of_7")]
