import json

import pytest

from tapgate.core.errors import ConfigError
from tapgate.project.config.document import read_document
from tapgate.project.config.environment import Environment
from tapgate.schema.values import dump_json


@pytest.mark.parametrize(
    ("written", "as_json"),
    [
        ("2024-01-01", '"2024-01-01"'),
        ("2024-01-01T00:00:00Z", '"2024-01-01T00:00:00Z"'),
        ("no", '"no"'),
        ("on", '"on"'),
        ("007", '"007"'),
        ("0x1F", '"0x1F"'),
        ("12:30", '"12:30"'),
        ("1_000", '"1_000"'),
        ("12e3", '"12e3"'),
        ("1.10", "1.10"),
        ("5432", "5432"),
        ("123456789012345678901234567890", "123456789012345678901234567890"),
        ("'5432'", '"5432"'),
        ("!!str 5432", '"5432"'),
        ("false", "false"),
        ("~", "null"),
        ("{1: a, no: b}", '{"1":"a","no":"b"}'),
    ],
)
def test_values_keep_their_spelling(project, written, as_json):
    assert dump_json(read_document(project.write("a.yaml", f"key: {written}")).data["key"]) == as_json


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("a: é\r\nb:\r\n  c: 1\r\n".encode(encoding))
    document = read_document(tmp_path / "a.yaml")
    assert document.data == {"a": "é", "b": {"c": 1}}
    assert document.where(("b", "c")).endswith("a.yaml:3: b.c")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_env_file_is_decoded_as_the_project_file_is(tmp_path, encoding):
    (tmp_path / ".env").write_bytes("TAPGATE_A=é\r\nTAPGATE_B=b\r\n".encode(encoding))
    assert Environment(tmp_path).fill("${TAPGATE_A}${TAPGATE_B}", "here") == "éb"


def test_other_bytes_are_refused_with_their_line(tmp_path):
    (tmp_path / ".env").write_bytes("A=1\nTAPGATE_A=é".encode("cp1252"))
    with pytest.raises(ConfigError, match="line 2 is not UTF-8"):
        Environment(tmp_path).fill("${TAPGATE_A}", "here")
    with pytest.raises(ConfigError, match="line 2 is not UTF-8"):
        read_document(tmp_path / ".env")


def test_json_with_tabs_and_escaped_pairs(project):
    value = {"a": {"b": "😀\t/"}}
    assert read_document(project.write("a.json", json.dumps(value, indent="\t"))).data == value


def test_merge_keys_may_be_overridden(project):
    document = read_document(project.write("a.yaml", "a: &base {x: 1, y: 2}\nb:\n  <<: *base\n  y: 3"))
    assert document.data["b"] == {"x": 1, "y": 3}
    assert document.lines["b", "y"] == 4


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a: 1\npassword: hunter2\npassword: hunter2", ":3: password: is already set on line 2"),
        ("a: 1\npassword: *hunter2", ":2: not valid YAML"),
        ("a: 1\npassword: !hunter2", ":2: password: YAML tags are not supported"),
        ("a: 1\npassword: hunter2: x", ":2: not valid YAML"),
        ("a:\n\tpassword: hunter2", "Indent with spaces"),
        ("a: 1\npassword:\xa0hunter2\nb: 2", "Line 2 has the character U+00A0"),
        ("a:\n\xa0\xa0password: hunter2", ":2: has the character U+00A0"),
        ("a:\n  password:\xa0hunter2", ":2: has the character U+00A0"),
        ("password: hunter2\xa0", ":1: has the character U+00A0"),
        ("password: hunter2\x00", "control character"),
        ('password: "hunter2\\UFFFFFFFF"', "names no character"),
        ("a: &a [hunter2, *a]", "nests without end"),
    ],
)
def test_errors_give_the_place_and_not_the_value(project, text, said):
    with pytest.raises(ConfigError) as raised:
        read_document(project.write("a.yaml", text))
    assert said in str(raised.value)
    assert "hunter2" not in str(raised.value)
