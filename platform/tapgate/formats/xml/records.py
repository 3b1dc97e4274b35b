"""The records of XML files, in constant memory.

    records = XmlRecords(Path("camt.xsd"), "BkToCstmrStmt/Stmt/Ntry", numbers="decimal")  # or ConfigError
    records.json_schema()           # of one record; without an XSD it has no properties, so columns are inferred
    for row in records.read(file):  # a seekable binary file; gzip.open gives one
        ...                         # XmlRow(line, record, ...) or BadXml(line, path, cause, xml)

The record path is local names joined by `/`. It may begin with the root or just below it. With no path the whole
document is one record, and is held in memory.

A record is a JSON value: integers are `int`, other numbers `Number` with all their digits, binary is base64, times of
day are in UTC, dates have no zone. A decimal of more than 38 digits is text.
Without an XSD every value is text, and an element is a list only where it repeats.

`read` raises `UnreadableFile`, before its first record, for a file that is not well formed, passes a limit or is
invalid outside its records. Only a broken `xs:key`, `xs:keyref` or `xs:unique` is raised after the last.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.sax.saxutils import escape

from lxml import etree  # type: ignore[import-untyped]

from tapgate.core.errors import ConfigError
from tapgate.formats.text import UnreadableFile
from tapgate.formats.xml import parser as xml
from tapgate.formats.xml.parser import Element, line_of, local_name
from tapgate.formats.xml.xsd import RootNeeded, Xsd
from tapgate.schema import types as t
from tapgate.schema.description import CONTENT, NO_DEFAULT, Array, FieldShape, Leaf, RecordShape, innermost
from tapgate.schema.jsonschema.from_description import json_schema_of
from tapgate.schema.jsonschema.nodes import SchemaError
from tapgate.schema.xsd.from_xsd import describe_element
from tapgate.schema.xsd.scalars import SPACE, text_reader

Decoder = Callable[[Element], Any]

_XSI = "{http://www.w3.org/2001/XMLSchema-instance}"
_NIL = f"{_XSI}nil"
_ZONE = re.compile(r"(?:Z|[+-]\d\d:\d\d)$")


# An element as a JSON value, under a description or without one.


class BadElement(Exception):
    def __init__(self, element: Element, cause: str, attribute: str | None = None) -> None:
        self.element, self.cause, self.attribute = element, cause, attribute


def inner_xml(element: Element) -> str:
    parts = [etree.tostring(child, encoding="unicode") for child in element]
    return escape(element.text or "", {"\r": "&#13;"}) + "".join(parts)


def _is_nil(element: Element) -> bool:
    return element.get(_NIL, "").strip() in ("true", "1")


def untyped_record(element: Element) -> dict[str, Any]:
    value = _untyped(element)
    return value if type(value) is dict else {CONTENT: value} if value and value.strip(SPACE) else {}


def _untyped(element: Element) -> Any:
    """Read an element without an XSD: all values are text, and one that repeats is a list."""
    attributes = [pair for pair in element.items() if not pair[0].startswith(_XSI)]
    if not attributes and not len(element):
        return element.text or (None if _is_nil(element) else "")
    record: dict[str, Any] = {}
    if not len(element):
        record = {CONTENT: element.text} if element.text else {}
    elif any(text and text.strip(SPACE) for text in (element.text, *(child.tail for child in element))):
        record[CONTENT] = inner_xml(element)
    else:
        for child in element:
            record.setdefault(local_name(child.tag), []).append(_untyped(child))
        record = {name: items if len(items) > 1 else items[0] for name, items in record.items()}
    named = {}
    for tag, text in attributes:
        name = local_name(tag)
        while name in record or name in named:
            name += "_2"
        named[name] = text
    return named | record


class Decoders:
    """`for_loading` gives what columns hold: a date without its zone, and too wide a decimal as text."""

    def __init__(self, for_loading: bool, validated: bool, zones_dropped: Counter[str]) -> None:
        self._for_loading, self._validated, self._zones_dropped = for_loading, validated, zones_dropped
        self._records: dict[RecordShape, Decoder] = {}

    def record(self, record: RecordShape) -> Decoder:
        if record in self._records:
            return self._records[record]
        elements: dict[str, tuple[str, Decoder, bool]] = {}
        attributes = {it.tag: (it.name, self._text(it)) for it in record.members if it.place == "attribute"}
        defaults = {it.name: it.default for it in record.members if it.tag in attributes and it.place == "attribute"}
        defaults = {name: default for name, default in defaults.items() if default is not NO_DEFAULT}
        others = next((it.name for it in record.members if it.place == "other attributes"), None)
        content = next((it for it in record.members if it.place in ("text", "markup")), None)
        content_name, read_content = (content.name, self._content(content, False)) if content else ("", None)
        lists = [it.name for it in record.members if isinstance(it.shape, Array) and not it.required]
        checks_text = not self._validated

        def decode(element: Element) -> dict[str, Any]:
            value = defaults.copy()
            for tag, text in element.items():
                if known := attributes.get(tag):
                    try:
                        value[known[0]] = known[1](text)
                    except ValueError as error:
                        raise BadElement(element, str(error), tag) from None
                elif not tag.startswith(_XSI):
                    if others is None:
                        raise BadElement(element, "the XSD does not declare this attribute", tag)
                    value.setdefault(others, {})[tag] = text
            if read_content:
                value[content_name] = read_content(element)
                return value
            if checks_text and any((it or "").strip(SPACE) for it in (element.text, *(it.tail for it in element))):
                raise BadElement(element, "the XSD allows no text here")
            for child in element:
                name, read, repeats = elements.get(child.tag) or _by_local_name(elements, child)
                if name not in value:
                    value[name] = [read(child)] if repeats else read(child)
                elif repeats:
                    value[name].append(read(child))
                else:
                    raise BadElement(child, "the XSD allows this element only once")
            for name in lists:
                if name not in value:
                    value[name] = []
            return value

        self._records[record] = decode
        for member in record.members:
            if member.place == "element":
                elements[member.tag] = (member.name, self._element(member), isinstance(member.shape, Array))
        return decode

    def _element(self, member: FieldShape) -> Decoder:
        shape = innermost(member.shape)
        if not isinstance(shape, RecordShape):
            return self._content(member, True)
        decode = self.record(shape)
        if not (member.shape.null_items if isinstance(member.shape, Array) else member.nullable):
            return decode
        return lambda it: None if _is_nil(it) and all(tag.startswith(_XSI) for tag in it.attrib) else decode(it)

    def _content(self, member: FieldShape, is_whole: bool) -> Decoder:
        shape, if_empty = innermost(member.shape), member.if_empty
        if isinstance(shape, Leaf) and shape.spelling == "markup":
            return lambda element: None if _is_nil(element) else inner_xml(element)
        read = self._text(member)

        def decode(element: Element) -> Any:
            if len(element):
                raise BadElement(element[0], "the XSD allows only text here")
            if is_whole and (tags := element.keys()) and (extra := [it for it in tags if not it.startswith(_XSI)]):
                raise BadElement(element, "the XSD does not declare this attribute", extra[0])
            if not (text := element.text):
                if _is_nil(element):
                    return None
                if if_empty is not NO_DEFAULT:
                    return if_empty
            try:
                return read(text or "")
            except ValueError as error:
                raise BadElement(element, str(error)) from None

        return decode

    def _text(self, member: FieldShape) -> Callable[[str], Any]:
        leaf = innermost(member.shape)
        assert isinstance(leaf, Leaf)
        read = text_reader(leaf)

        def without_zone(text: str) -> Any:
            day = read(text)
            if zone := _ZONE.search(day):
                self._zones_dropped[member.name] += 1
            return day[: zone.start()] if zone else day

        if self._for_loading and isinstance(leaf.type, t.Date):
            return without_zone
        if self._for_loading and isinstance(leaf.type, t.Numeric) and leaf.type.precision > t.MAX_PRECISION:
            return lambda text: str(read(text))
        return read


def _by_local_name(elements: dict[str, tuple[str, Decoder, bool]], child: Element) -> tuple[str, Decoder, bool]:
    """Match by local name, for a document that is not validated and may lack its namespace."""
    name = local_name(child.tag)
    for tag, known in elements.items():
        if local_name(tag) == name:
            return known
    raise BadElement(child, "the XSD does not declare this element here")


# The records of XML files, in constant memory.


class XmlRow(NamedTuple):
    line: int
    record: dict[str, Any]
    element: Element  # good until the next record is read


class BadXml(NamedTuple):
    line: int  # of the fault
    path: str  # of the fault, from the root
    cause: str
    xml: str  # the whole record


class XmlRecords:
    def __init__(
        self,
        xsd: Path | None,
        record_path: str | None = None,
        numbers: str = "double",
        *,
        root: str | None = None,
        document_root: str | None = None,
        validate: bool = True,
        for_loading: bool = True,
    ) -> None:
        """`root` may also name an element inside the documents, whose own root is then `document_root`.

        `for_loading` fits decimals to a destination's columns; without it they are as an Avro schema has them.
        """
        self._steps = [local_name(step).rpartition(":")[2] for step in (record_path or "").split("/") if step.strip()]
        self._xsd = Xsd(xsd) if xsd else None
        self._validates = validate and xsd is not None
        self._root_name = root and local_name(root)
        if not xsd and not self._steps and root and local_name(document_root or root) != self._root_name:
            self._steps, self._root_name = [local_name(root)], None
        self.description: RecordShape | None = None
        self._decode: Decoder = untyped_record
        self.zones_dropped: Counter[str] = Counter()  # dates that lost one, by field, for the caller to report
        self.stand_ins: set[str] = set()  # members of a step's substitution group that the last file has
        if self._xsd:
            self._way = _declarations(self._xsd, root, document_root, self._steps)
            self._steps = [step.local_name for step in self._way]
            self._root_name = self._steps[0]
            try:
                self.description = describe_element(self._way[-1], numbers == "decimal", roomy=for_loading)
            except SchemaError as error:
                raise ConfigError(f"{xsd} cannot be used: {error}.") from None
            self._decode = Decoders(for_loading, self._validates, self.zones_dropped).record(self.description)
            self._validator = self._xsd.validator() if validate else None

    def json_schema(self) -> dict[str, Any]:
        return json_schema_of(self.description, for_loading=True) if self.description else {"type": "object"}

    def read(self, data: IO[bytes]) -> Iterator[XmlRow | BadXml]:
        first = xml.first_element(data)
        self.stand_ins.clear()
        steps = self._steps_below(first)
        if not steps:
            *_, (document, _) = xml.growing(data, first.tag)
            yield self._row(document, self._document_error if self._validates else None)
            return
        violation = self._survey(data, first)
        check = self._record_error if violation else None
        names, seen = [f"{{*}}{step}" for step in steps], set[str]()
        found = explained = False
        for root, is_open in xml.growing(data, first.tag):
            for element in _finished(root, names, is_open, seen):
                row = self._row(element, check)
                found, explained = True, explained or type(row) is BadXml
                yield row
        self.stand_ins.update(map(local_name, seen & self._substitutes))
        if violation and not explained:
            raise UnreadableFile(f"it breaks its XSD ({xml.plain(violation)}). Correct the file")
        if not found and seen and not self._xsd:
            held = ", ".join(sorted(map(local_name, seen))[:20])
            raise UnreadableFile(f"it has no element at {'/'.join(steps)}, only {held}. Correct the record path")

    def _steps_below(self, root: Element) -> list[str]:
        name = local_name(root.tag)
        if self._root_name not in (None, name):
            raise UnreadableFile(
                f"line {line_of(root)}: its root is `{name}`, not `{self._root_name}`. Use the schema made for it"
            )
        if self._validates and root.tag != self._way[0].name:
            has, wanted = (etree.QName(tag).namespace or "none" for tag in (root.tag, self._way[0].name))
            raise UnreadableFile(
                f"line {line_of(root)}: the namespace of /{name} is {has}, and the XSD is for {wanted}. "
                "Use the XSD made for it"
            )
        return self._steps[1:] if self._steps[:1] == [name] else self._steps

    def _survey(self, data: IO[bytes], root: Element) -> str | None:
        """Read the file once at libxml2's speed. Records need checking one by one only if that finds a violation."""
        xml.check_well_formed(data, root.tag)
        if not self._validates:
            return None
        if (dtd := root.getroottree().docinfo.internalDTD) is not None and dtd.entities():
            raise UnreadableFile("it declares entities, which cannot be validated record by record. Write them out")
        if not (violation := xml.first_violation(data, root.tag, self._validator)):
            return None
        outside = xml.first_violation(data, root.tag, self._outline)
        if outside and "specified by xsi:type" in outside[1]:  # no type extends the one that the outline gives records
            outside = xml.first_violation_around(data, self._steps, self._outline)
        elif outside:
            outside = xml.first_violation(data, root.tag, self._outline, by_line=True) or violation
        if outside:
            line, message = outside
            raise UnreadableFile(
                f"line {line}: it breaks its XSD outside the records ({xml.plain(message)}). Correct the file"
            )
        return violation[1]

    @cached_property
    def _substitutes(self) -> set[str]:
        heads = [step.ref if step.ref is not None else step for step in self._way[1:]] if self._xsd else []
        return {member.name for head in heads for member in head.iter_substitutes()}

    @cached_property
    def _outline(self) -> Any:
        return self._xsd and self._xsd.outline_validator(self._way[-1])

    @cached_property
    def _check_record(self) -> Any:
        return self._xsd and self._xsd.record_validator(self._way[-1])

    def _record_error(self, element: Element) -> BadElement | None:
        error = self._check_record(element)
        return error and BadElement(_at(element, (error.path or "").split("/")[3:]), xml.plain(error.message))

    def _document_error(self, root: Element) -> BadElement | None:
        assert self._validator is not None
        if self._validator.validate(root):
            return None
        error = self._validator.error_log[0]
        return BadElement(_at(root, (error.path or "").split("/")[2:]), xml.plain(error.message))

    def _row(self, element: Element, check: Callable[[Element], BadElement | None] | None) -> XmlRow | BadXml:
        try:
            if not (bad := check(element) if check else None):
                return XmlRow(line_of(element), self._decode(element), element)
        except BadElement as error:
            bad = error
        except RecursionError:
            bad = BadElement(element, "it is nested too deeply")
        path = path_of(bad.element) + (f"/@{local_name(bad.attribute)}" if bad.attribute else "")
        text = etree.tostring(element, encoding="unicode", with_tail=False)
        return BadXml(line_of(bad.element), path, bad.cause, text)


def path_of(element: Element) -> str:
    """Spell an element's path without positions, as those before a record are gone. The line tells which it is."""
    return "".join(f"/{local_name(step.tag)}" for step in reversed([element, *element.iterancestors()]))


def _declarations(xsd: Xsd, root: str | None, document_root: str | None, steps: list[str]) -> list[Any]:
    if document_root and not xsd.has_root(local_name(document_root)):
        document_root = None
    if root and not steps and (document_root or not xsd.has_root(local_name(root))):
        with suppress(RootNeeded):
            if way := xsd.way_to(xsd.root(document_root), local_name(root)):
                return way
    if root is None and steps and xsd.has_root(steps[0]):
        try:
            top = xsd.root(None)
            return xsd.descend(top, steps[top.local_name == steps[0] :])
        except ConfigError:
            root = steps[0]
    try:
        top = xsd.root(root)
    except RootNeeded:
        top = xsd.root(document_root)
    return xsd.descend(top, steps[1:] if steps[:1] == [top.local_name] else steps)


def _finished(parent: Element, names: Sequence[str], is_open: bool, seen: set[str]) -> Iterator[Element]:
    """Yield and remove the whole records below `parent`. An open parent's last child may be incomplete."""
    if not len(parent):
        return
    last = parent[-1] if is_open else None
    last_is_on_path = False
    if len(seen) < 1000:
        seen.update(child.tag for child in parent)
    for child in parent.iterchildren(names[0]):
        last_is_on_path = child is last
        if len(names) > 1:
            yield from _finished(child, names[1:], last_is_on_path, seen)
        elif not last_is_on_path:
            yield child
    del parent[:-1]
    if last is not None and not last_is_on_path:
        xml.prune(last)


def _at(element: Element, steps: list[str]) -> Element:
    """Follow a path as libxml2 spells it, such as `*[2]/p:name`, as far as it leads."""
    for step in steps:
        name, _, position = step.removesuffix("]").partition("[")
        prefix, _, name = name.rpartition(":")
        alike = [it for it in element if name == "*" or (local_name(it.tag), it.prefix or "") == (name, prefix)]
        if len(alike) < int(position or 1):
            break
        element = alike[int(position or 1) - 1]
    return element
