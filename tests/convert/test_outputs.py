"""JSON Schema, BigQuery and Markdown from each language."""

import json

import jsonschema
import pytest
from markdown_it import MarkdownIt

from support.documents import SHOP, record
from support.harness import stream
from tapgate.assets import load_definitions
from tapgate.core.report import Observer
from tapgate.project.project import read_project
from tapgate.schema.markdown import markdown_text

TREE = record(
    "tree",
    id={"type": "int", "doc": "a | b <img src=x> [l](http://x)\nmore"},
    blob=["null", "bytes"],
    price={"type": {"type": "bytes", "logicalType": "decimal", "precision": 20, "scale": 10}},
    kids={"type": {"type": "array", "items": "tree"}, "default": []},
    counts={"type": {"type": "map", "values": "long"}},
    either=["int", "string"],
) | {"doc": "A tree"}


def test_markdown(desk):
    assert desk.schema(TREE, "markdown").splitlines() == [
        "| Field(path) | Type | Documentation |",
        "|---|---|---|",
        "|  | record | Type: A tree |",
        r"| id | int | a \| b &lt;img src=x> `[l](http://x)`<br/>more |",
        "| blob? | bytes |  |",
        "| price | decimal(20,10) |  |",
        "| kids[] | record | Type: A tree |",
        "| counts() | long |  |",
        "| either | int or string |  |",
    ]
    assert "| order[].note? | string |  |" in desk.schema(SHOP, "markdown")


@pytest.mark.parametrize(
    "text",
    [
        "Renew at https://example.test/renew, www.example.test or ann@example.test",
        "# a *b* _c_ `d` ![e](f) <g> &amp; ~~h~~ i_j \\",
        *("1. a", "2) a", "- a", "+ a", "> a", "---"),
    ],
)
def test_markdown_shows_a_sources_words_as_they_are(text):
    """GitHub's dialect, which Dagster renders, finds links in all but code."""
    opening, inline, _ = MarkdownIt("commonmark").enable("strikethrough").parse(markdown_text(text))
    assert opening.type == "paragraph_open"
    assert "".join(token.content for token in inline.children) == text
    assert all(token.type == "code_inline" or "example" not in token.content for token in inline.children)
    assert {token.type for token in inline.children} <= {"text", "code_inline"}


def test_bigquery(desk):
    assert [(it["name"], it["type"], it["mode"]) for it in desk.schema(TREE, "bigquery")] == [
        ("id", "INTEGER", "REQUIRED"),
        ("blob", "BYTES", "NULLABLE"),
        ("price", "BIGNUMERIC", "REQUIRED"),
        ("kids", "JSON", "REPEATED"),
        ("counts", "JSON", "REQUIRED"),
        ("either", "JSON", "REQUIRED"),
    ]
    order = desk.schema(SHOP, "bigquery")[1]
    assert (order["mode"], order["fields"][1]) == (
        "REPEATED",
        {"name": "amount", "type": "NUMERIC", "mode": "REQUIRED"},
    )


def test_json_schema_judges_records_and_leads_to_the_same_avro(desk):
    validator = jsonschema.Draft202012Validator(desk.schema(TREE, "json-schema"))
    leaf = {"id": 1, "blob": None, "price": 1.5, "counts": {"a": 1}, "either": "x"}
    assert validator.is_valid(leaf | {"kids": [leaf]})
    assert not validator.is_valid(leaf | {"kids": [leaf | {"id": 2**31}]})
    direct, by_way = desk.types(SHOP, root="order"), desk.types(desk.schema(SHOP, "json-schema", root="order"))
    assert direct == by_way


def test_a_stream_asset_is_described_by_the_table_of_its_selected_fields(project):
    properties = {"id": {"type": "integer", "description": "![x](y)"}, "secret": {"type": "string"}}
    project.configure(streams={"orders": {"exclude": ["secret"]}})
    project.script({"orders": stream(properties=properties)})
    read_project(project.file).source("shop").discover(Observer())
    specs = {spec.key.path[-1]: spec for spec in load_definitions(project.file).resolve_all_asset_specs()}
    assert specs["orders"].description.splitlines() == [
        "The stream orders",
        "",
        "| Field(path) | Type | Documentation |",
        "|---|---|---|",
        r"| id? | long | !\[x\](y) |",
    ]


def test_the_command_prints_the_schema(project):
    project.write("tree.json", json.dumps(TREE))
    assert json.loads(project.run("schema", "tree.json", "--to", "avro").stdout) == TREE
