"""An element as a JSON value, under a description or without one."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any
from xml.sax.saxutils import escape

from lxml import etree  # type: ignore[import-untyped]

from tapgate.formats.xml.parser import Element, local_name
from tapgate.schema import types as t
from tapgate.schema.description import CONTENT, NO_DEFAULT, Array, FieldShape, Leaf, RecordShape, innermost
from tapgate.schema.xsd.scalars import SPACE, text_reader

Decoder = Callable[[Element], Any]

_XSI = "{http://www.w3.org/2001/XMLSchema-instance}"
_NIL = f"{_XSI}nil"
_ZONE = re.compile(r"(?:Z|[+-]\d\d:\d\d)$")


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
