"""Small schemas and documents, written where a test wants them."""

import json
from pathlib import Path

import fastavro

import tapgate


def xsd(body, attributes=""):
    return f'<xs:schema xmlns:xs="http://www.w3.org/2001/XMLSchema" {attributes}>{body}</xs:schema>'


def element(name, children="", attributes="", occurs="", model="sequence"):
    content = f"<xs:{model}>{children}</xs:{model}>{attributes}"
    return f'<xs:element name="{name}" {occurs}><xs:complexType>{content}</xs:complexType></xs:element>'


def leaf(name, type_="string", more=""):
    return f'<xs:element name="{name}" type="xs:{type_}" {more}/>'


def restricted(name, base, **facets):
    rules = "".join(f'<xs:{facet} value="{value}"/>' for facet, value in facets.items())
    simple = f'<xs:simpleType><xs:restriction base="xs:{base}">{rules}</xs:restriction></xs:simpleType>'
    return f'<xs:element name="{name}">{simple}</xs:element>'


def record(name="r", **fields):
    listed = [
        {"name": key, **(it if isinstance(it, dict) and "type" in it else {"type": it})} for key, it in fields.items()
    ]
    return {"type": "record", "name": name, "fields": listed}


MANY, OPTIONAL = 'maxOccurs="unbounded"', 'minOccurs="0"'
ORDER = element(
    "order",
    restricted("amount", "decimal", totalDigits=8, fractionDigits=2) + leaf("note", more=OPTIONAL),
    '<xs:attribute name="id" type="xs:int" use="required"/>',
    MANY,
)
SHOP = xsd(element("shop", leaf("opened", "date") + ORDER), 'targetNamespace="urn:shop" elementFormDefault="qualified"')


def shop(*amounts, opened="2024-01-31"):
    """The order with id N is on line N + 2."""
    orders = "".join(f'<order id="{n}"><amount>{amount}</amount></order>\n' for n, amount in enumerate(amounts, 1))
    return f'<shop xmlns="urn:shop">\n<opened>{opened}</opened>\n{orders}</shop>'


class Desk:
    def __init__(self, folder):
        self.folder = folder
        self.out = folder / "out.avro"

    def file(self, name, content):
        if content is None or isinstance(content, Path):
            return content
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (self.folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return self.folder / name

    def schema(self, schema, to="avro", **options):
        text = tapgate.convert_schema(self.file("schema", schema), to, **options)
        if to == "avro":
            fastavro.parse_schema(json.loads(text))
        return text if to == "markdown" else json.loads(text)

    def types(self, schema, **options):
        return {field["name"]: field["type"] for field in self.schema(schema, **options)["fields"]}

    def convert(self, document, schema=None, read_schema=None, **options):
        """Keeps the report as `done`, and gives the records that fastavro reads back."""
        self.out.unlink(missing_ok=True)
        schemas = {"schema": self.file("schema", schema), "read_schema": self.file("read.avsc", read_schema)}
        self.done = tapgate.convert_files(self.file("in", document), self.out, **schemas, **options)
        return self.written() if self.out.exists() else None

    def written(self):
        with self.out.open("rb") as file:
            return list(fastavro.reader(file))

    @property
    def places(self):
        return [(problem.line, problem.path) for problem in self.done.problems]
