"""Real files that others wrote."""

import json
import re
from decimal import Decimal

import pytest

from support.files_project import FilesProject
from support.warehouse import PUBLIC

CAMT, AVRO = PUBLIC / "iso20022-camt053", PUBLIC / "apache-avro"
pytestmark = pytest.mark.skipif(not (CAMT.exists() and AVRO.exists()), reason="no public samples beside this checkout")


@pytest.mark.parametrize("version", [2, 3, 4, 8])
def test_bank_statements_load_with_exact_amounts(tmp_path, version):
    files = FilesProject(tmp_path)
    files.stream = {
        "path": f"{CAMT}/xml/camt053.v{version}*.xml",
        "schema": f"{CAMT}/xsd/camt.053.001.0{version}.xsd",
        "record_path": "BkToCstmrStmt/Stmt",
    }
    said = files.sync(contract="freeze-and-discard")
    assert re.search(r"wrong.xml was not read: line \d+: .*Stmt", said) if version == 2 else not said
    assert files.column("select count(*) from bad") == [0]
    valid = [path for path in (CAMT / "xml").glob(f"camt053.v{version}*.xml") if "wrong" not in path.name]
    assert valid
    for column, element in {"bal": "Bal", "ntry": "Ntry"}.items():
        assert files.column(f"select distinct typeof({column}[1].amt.value) from t")[0].startswith("DECIMAL")
        loaded = {}
        for file, _, amounts in files.placed(f"[x.amt.value for x in {column}]"):
            loaded.setdefault(file, []).extend(map(Decimal, amounts or ()))
        first_amount = re.compile(rf"<{element}>.*?<Amt [^>]*>([^<]*)<", re.DOTALL)
        assert loaded == {str(path): list(map(Decimal, first_amount.findall(path.read_text()))) for path in valid}


def test_the_weather_loads_in_every_codec(tmp_path):
    files = FilesProject(tmp_path)
    files.stream["path"] = f"{AVRO}/weather*.avro"
    assert not files.sync()
    expected = [list(json.loads(line).values()) for line in (AVRO / "weather.json").read_text().splitlines()]
    assert sorted(files.rows("select station, time, temp from t")) == sorted(expected * 5)


def test_other_avro_files_load_or_are_reported(tmp_path):
    files = FilesProject(tmp_path)
    files.stream = {"path": f"{AVRO}/**/[dst]*.avro*", "format": "avro"}
    said = files.sync()
    assert "test.avro12 was not read: it does not begin as an Avro container file" in said
    assert said.count("was not read") == 1
    assert files.column("select text from t where text is not null") == ["hello", "bonjour", "guten tag"]
    assert files.rows("select data1, data2.d1 from t where data1 is not null") == [
        ['"textValue"', None],
        ["123", "false"],
        ["3", '"text value"'],
    ]
    assert files.rows("select count(id), arg_min(last, id), arg_max(age, id) from t") == [[6001, "Hicks", 31]]
