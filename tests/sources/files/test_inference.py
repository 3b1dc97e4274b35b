"""The columns that files get without a schema."""

import pytest

from sources.files.test_source import XSD, parquet
from support.files_project import FilesProject
from support.warehouse import Warnings
from tapgate.sources.files import inference


@pytest.fixture
def files(tmp_path):
    return FilesProject(tmp_path)


def in_order(files, columns):
    return files.rows(f"select {columns} from t order by _tapgate_sequence")


def test_a_column_with_one_meaning_is_typed(files):
    columns = {
        "comma": (["1234,5", "19,99"], [1234.5, 19.99]),
        "thousands": (["1,234.50", "19.99"], [1234.5, 19.99]),
        "millions": (["1,234,567", "12,345"], [1234567, 12345]),
        "spaced": (["1\xa0234,5", "2 000"], [1234.5, 2000.0]),
        "owed": (["(7.25)", "3-"], [-7.25, -3.0]),
        "zero": (["0.0", "-0.00"], [0.0, 0.0]),
        "exponent": (["0.5", "1e-05"], [0.5, 1e-05]),
        "in_full": (["0.5", "0.30000000000000004"], [0.5, 0.30000000000000004]),
        "day_first": (["25.03.2024", "03.04.2024"], ["2024-03-25", "2024-04-03"]),
        "month_first": (["3/25/2024", "4/3/2024"], ["2024-03-25", "2024-04-03"]),
        "named": (
            ["25 Mar 2024 1:05 PM", "2024-04-03 10:00"],
            ["2024-03-25 13:05:00+00:00", "2024-04-03 10:00:00+00:00"],
        ),
    }
    rows = [columns, *zip(*(cells for cells, _ in columns.values()), strict=True)]
    files.write("a.tsv", "".join("\t".join(row) + "\n" for row in rows))
    assert not files.sync()
    assert {name: files.column(f"select {name} from t") for name in columns} == {
        name: values for name, (_, values) in columns.items()
    }
    assert not files.heard


def test_codes_and_cells_that_would_become_equal_stay_as_written(files):
    columns = {
        "version": ["1.1", "1.10"],
        "power": ["4012", "31E5"],
        "phone": ["+4930123", "+4420456"],
        "spaced": ["123 456", "234 567"],
        "address": ["10.100.100.100", "10.200.100.100"],
        "release": ["1.10.100", "2.11.200"],
        "ids": ["101,102,103", "104,105,106"],
        "mixed": ["1.5", "1,5"],
        "zero": ["0", "-0"],
        "long": ["0.12345678901234567891", "0.5"],
        "amount": ["1,234", "5,678"],
        "day": ["03/04/2024", "05/06/2024"],
    }
    files.write("a.tsv", "".join("\t".join(row) + "\n" for row in [columns, *zip(*columns.values(), strict=True)]))
    assert not files.sync()
    assert {name: files.column(f'select "{name}" from t') for name in columns} == columns
    version, amount, day = files.heard
    assert "`version`" in version and "`decimal_mark`" in amount and "`date_order`" in day


@pytest.mark.parametrize(
    ("cells", "numbers"), [(["1,2", "2,5", "4"], [1.2, 2.5, 4]), (["246.601", "1.200", "950"], [246601, 1200, 950])]
)
def test_choices_and_thousands_are_not_taken_for_fractions(files, cells, numbers):
    files.write("a.csv", "id,x\n" + "".join(f'1,"{cell}"\n' for cell in cells))
    assert not files.sync()
    assert files.column("select x from t order by _tapgate_sequence") == cells
    assert "`decimal_mark`" in files.heard[0]
    files.stream["decimal_mark"] = ","
    assert not files.sync(full_refresh=True)
    assert files.column("select x from t order by _tapgate_sequence") == numbers


@pytest.mark.parametrize("hiding", [{"exclude": ["email"]}, {"transforms": [{"field": "email", "type": "SET-NULL"}]}])
def test_a_repeated_name_does_not_bring_a_hidden_field_into_the_table(files, hiding):
    files.write("a.csv", "id,email,email\n1,ann@a.test,ann@b.test\n")
    assert "would be stored as `email_3`" in files.sync(**hiding)
    assert not files.sync(**hiding, streams={"t": {"exclude": ["email_3"]}})
    assert files.column("select id from t") == [1]
    assert "ann@" not in str(files.rows("VALUES t"))


def test_a_glob_passes_over_what_spark_leaves_beside_its_output(files):
    files.stream["path"] = "in/**/*"
    for name in ("part-0.csv", "_temporary/0/part-0.csv", "_SUCCESS", "_committed_123"):
        files.write(name, "id\n1\n")
    assert not files.sync()
    assert files.column("select _sdc_source_file from t") == ["in/part-0.csv"]


def test_another_column_or_a_setting_settles_a_doubtful_one(files):
    files.write("a.csv", "Ort;Einwohner;Quote;Tag\nAlt;246.601;1,5;03.04.2024\nNeu;126.949;2,25;04.04.2024\n")
    files.stream["date_order"] = "dmy"
    assert not files.sync()
    assert in_order(files, "einwohner, quote, tag") == [[246601, 1.5, "2024-04-03"], [126949, 2.25, "2024-04-04"]]


@pytest.mark.parametrize("place", ["files", "settings"])
def test_a_key_of_1_1_is_not_overwritten_by_a_later_1_10(files, place):
    settings = {"keys": ["version"]}
    if place == "files":
        files.stream, settings = files.stream | settings, {}
    for name, version in {"a.csv": "1.1", "b.csv": "1.10"}.items():
        files.write(name, f"version,notes\n{version},x\n")
        assert not files.sync(**settings)
    assert in_order(files, "version") == [["1.1"], ["1.10"]]


def test_cells_past_the_sample_are_not_bent_to_its_type(files, monkeypatch):
    monkeypatch.setattr(inference, "SAMPLED_ROWS", 2)
    files.write("a.csv", "code,version\n1,1.1\n2,1.2\n3.5,1.3\n0042,1.4\n1_000,1.10\n")
    assert not files.sync()
    expected = [["0042", "1.4"], ["1.0", "1.1"], ["1.10", "1_000"], ["1.2", "2.0"], ["1.3", "3.5"]]
    assert files.rows("VALUES t") == expected


@pytest.mark.parametrize("settings", [{}, {"transforms": [{"field": "price", "type": "RENAME", "to": "cost"}]}])
def test_stored_columns_keep_their_names_and_types_until_a_full_refresh(files, settings):
    first = files.write("a.csv", "price;n\non request;1\n19,99;2\n")
    assert not files.sync(**settings)
    first.unlink()
    files.write("b.csv", "price;N\n7,50;n/a\n")
    files.source(**settings).discover(Warnings())
    assert not files.sync(**settings)
    price = "cost" if settings else "price"
    assert in_order(files, f"{price}, n, n__v_string") == [
        ["on request", 1, None],
        ["19,99", 2, None],
        ["7,50", None, "n/a"],
    ]
    assert not files.sync(full_refresh=True, **settings)
    assert in_order(files, f"{price}, n") == [[7.5, "n/a"]]


def test_a_hash_or_a_chosen_type_gets_the_same_cell_in_every_run(files):
    settings = {"columns": {"b": "text"}, "transforms": [{"field": "a", "type": "HASH", "key": "k" * 32}]}
    for name in ("a.csv", "b.csv"):
        files.write(name, "a;b\n25.03.2024;19,90\n")
        assert not files.sync(**settings)
    assert files.rows("select count(*), count(distinct a), min(b), max(b) from t") == [[2, 1, "19,90", "19,90"]]


@pytest.mark.parametrize("at_once", [True, False])
def test_a_field_in_another_spelling_fills_the_same_column(files, at_once):
    contents = {
        "1.jsonl": '{"id": 1, "home_town": "Ely"}\n',
        "2.jsonl": '{"id": 2, "HomeTown": "Rye"}\n',
        "3.parquet": parquet({"ID": [3], "HOME_TOWN": ["Hay"]}),
        "4.xml": "<r><Home-Town>Ayr</Home-Town></r>",
    }
    for name, content in contents.items():
        files.write(name, content)
        assert at_once or not files.sync()
    assert not files.sync()
    assert files.rows("COLUMNS t") == ["home_town", "id"]
    assert in_order(files, "id, home_town") == [[1, "Ely"], [2, "Rye"], [3, "Hay"], [None, "Ayr"]]


def test_two_spellings_in_one_record_stay_apart_and_an_excluded_field_stays_out(files):
    files.write("1.jsonl", '{"id": 1, "pin": "hunter22"}\n')
    assert not files.sync(exclude=["pin"])
    files.write("2.jsonl", '{"id": 2, "ID": 3, "PIN": "hunter22"}\n')
    assert not files.sync(exclude=["pin"])
    assert files.rows("VALUES t") == [["1"], ["2", "3"]]


def test_names_that_only_look_alike_stay_apart(files):
    files.write("a.jsonl", '{"id": 1, "q11": 1}\n{"_id": 2, "q1.1": 2}\n')
    assert not files.sync()
    assert files.rows("COLUMNS t") == ["_id", "id", "q11", "q1_1"]


@pytest.mark.parametrize("settings", [{}, {"header_line": 1}])
def test_a_later_csv_without_a_header_does_not_become_new_columns(files, settings):
    files.stream |= settings
    files.write("a.csv", "name,town\nAnn,Ely\n")
    files.write("b.csv", "Bob,Rye\nCy,Hay\n")
    assert "in/b.csv was not read: its header, at line 1, has none of the stream's fields" in files.sync()
    assert files.rows("COLUMNS t") == ["name", "town"]


def test_folder_names_are_columns(files):
    files.stream = {"path": "in/**/*", "keys": ["id", "region"]}
    files.write("region=east/year=2024/a.parquet", parquet({"id": [1]}))
    files.write("region=New%20York/year=2025/a.csv", "id\n1\n")
    assert not files.sync()
    files.write("region=own/year=__HIVE_DEFAULT_PARTITION__/a.json", '{"id": 1, "Region": "its own"}')
    files.write("region=west/year=2026/month=03/a.parquet", parquet({"id": [1], "year": [1999]}))
    assert not files.sync()
    assert in_order(files, "region, year, month") == [
        ["New York", 2025, None],
        ["east", 2024, None],
        ["its own", None, None],
        ["west", 1999, "03"],
    ]


def test_a_folder_column_takes_its_type_from_a_given_schema(files):
    files.stream = {
        "path": "in/**/*",
        "schema": {"properties": {"id": {"type": "integer"}, "year": {"type": "integer"}}},
    }
    files.write("year=2024/shop=7/a.csv", "id\n1\n")
    assert not files.sync(contract="freeze-and-raise")
    assert in_order(files, "id, year, shop") == [[1, 2024, "7"]]


def test_a_table_stored_without_a_folder_column_gets_it_only_for_all_its_rows(files):
    files.stream["path"] = "in/**/*"
    files.write("region=east/a.csv", "id\n1\n")
    assert not files.sync(exclude=["region"])
    files.write("region=west/a.csv", "id\n2\n")
    assert not files.sync()
    assert files.rows("VALUES t") == [["1"], ["2"]]
    assert "`region=`" in files.heard[0] and "--full-refresh" in files.heard[0]
    assert not files.sync(full_refresh=True)
    assert in_order(files, "id, region") == [[1, "east"], [2, "west"]]


def test_members_of_a_substitution_group_are_named_and_can_have_a_stream(files):
    (files.folder / "s.xsd").write_text("""<xs:schema xmlns:xs="http://www.w3.org/2001/XMLSchema">
      <xs:complexType name="P"><xs:attribute name="id" type="xs:int"/></xs:complexType>
      <xs:element name="payment" type="P"/><xs:element name="refund" type="P" substitutionGroup="payment"/>
      <xs:element name="day"><xs:complexType><xs:sequence><xs:element ref="payment" maxOccurs="unbounded"/>
      </xs:sequence></xs:complexType></xs:element></xs:schema>""")
    files.write("a.xml", '<day><payment id="1"/><refund id="2"/></day>')
    files.stream |= {"schema": "s.xsd", "record_path": "payment"}
    assert not files.sync()
    assert in_order(files, "id") == [[1]]
    assert "`refund` elements are not loaded" in files.heard[0]
    files.stream["record_path"] = "day/refund"
    assert not files.sync(full_refresh=True)
    assert in_order(files, "id") == [[2]]


def test_an_unread_xml_file_is_not_quoted(files):
    (files.folder / "s.xsd").write_text(
        XSD.replace(
            "</xs:sequence></xs:complexType></xs:element></xs:schema>",
            '</xs:sequence><xs:attribute name="pin" type="xs:int"/></xs:complexType></xs:element></xs:schema>',
        )
    )
    files.stream |= {"schema": "s.xsd", "record_path": "one"}
    files.write("a.xml", '<all pin="hunter22"><one><n>1</n><sum>1</sum></one></all>')
    said = files.sync()
    assert "in/a.xml was not read: line 1" in said and "hunter22" not in said
