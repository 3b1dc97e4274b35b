"""Parsing XML that nobody vouches for: nothing is fetched, and entities, depth and text have limits."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from lxml import etree  # type: ignore[import-untyped]

from tapgate.formats.text import UnreadableFile

Element = Any

_CHUNK_BYTES = 64 * 1024
_EXACT_LINES = 65535
_SAFE: dict[str, Any] = {
    "resolve_entities": "internal",
    "load_dtd": False,  # `collect_ids=False` would undo this
    "no_network": True,
    "huge_tree": False,  # keeps libxml2's limits
    "remove_comments": True,
    "remove_pis": True,
}
_REFUSALS = {
    "amplification|entity reference loop|entity nesting": "its entities expand past the limit. Write their text out",
    "excessive depth": "its elements nest deeper than the limit of 256 levels. Export it with fewer levels",
    "too long|too big|huge|buffer size limit": "it has a text or name past the limit of 10 MB. Export it without that",
    "encoding|proper utf-8": "its bytes are not in the encoding that it declares (UTF-8 if none). "
    'Save it as UTF-8, or begin it with such as <?xml version="1.0" encoding="windows-1252"?>',
}
_NAMESPACE = re.compile(r"(?<=['( ])\{[^{}' ]*\}(?=\w)")


class _Served(etree.Resolver):  # type: ignore[misc]
    """Answers every request of libxml2 from memory, so that it opens nothing itself."""

    def __init__(self, texts: Mapping[str, bytes]) -> None:
        self._texts = texts

    def resolve(self, url: str, _: str, context: Any) -> Any:
        return self.resolve_string(self._texts.get(url, b" "), context, base_url=url)


def safe_parser(served: Mapping[str, bytes] | None = None) -> Any:
    parser = etree.XMLParser(**_SAFE)
    parser.resolvers.add(_Served(served or {}))
    return parser


def _pull_parser(tag: str | None = None, schema: Any = None, event: str = "start") -> Any:
    parser = etree.XMLPullParser(events=(event,), tag=tag, schema=schema, **_SAFE)
    parser.resolvers.add(_Served({}))
    return parser


def local_name(tag: str) -> str:
    return tag.rpartition("}")[2]


def first_element(data: IO[bytes]) -> Element:
    """Give the root, of which only the start tag is sure to have been read."""
    data.seek(0)
    parser = _pull_parser()
    try:
        while chunk := data.read(512):
            parser.feed(chunk)
            for _, root in parser.read_events():
                return root
        return parser.close()
    except etree.XMLSyntaxError as error:
        raise refusal(error, parser) from None


def growing(data: IO[bytes], root_tag: str) -> Iterator[tuple[Element, bool]]:
    """Yield the root after each chunk, and whether more will come. The caller removes what it is done with."""
    parser = _pull_parser(root_tag)
    try:
        for root in _fed(parser, _chunks(data)):
            yield root, True
        root = parser.close()
    except etree.XMLSyntaxError as error:
        raise refusal(error, parser) from None
    # Beside an external DTD, libxml2 may only warn of an entity that it left out.
    if any("not defined" in entry.message for entry in parser.feed_error_log):
        raise refusal(None, parser)
    yield root, False


def check_well_formed(data: IO[bytes], root_tag: str) -> None:
    for root, _ in growing(data, root_tag):
        prune(root)


def first_violation(data: IO[bytes], root_tag: str, schema: Any, by_line: bool = False) -> tuple[int, str] | None:
    """Validate in constant memory. The line is known only `by_line`, which is slower."""
    parser = _pull_parser(root_tag, schema)
    line = ended = 0

    def lines() -> Iterator[bytes]:
        nonlocal line, ended
        for chunk in _chunks(data):
            for piece in chunk.splitlines(keepends=True):
                line, ended = ended + 1, ended + piece.endswith(b"\n")
                yield piece

    try:
        for root in _fed(parser, lines() if by_line else _chunks(data)):
            if errors := parser.feed_error_log.filter_from_errors():
                return line, errors[0].message
            prune(root)
        parser.close()
    except etree.XMLSyntaxError as error:
        return line, error.msg
    return None


def first_violation_around(data: IO[bytes], way: Sequence[str], schema: Any) -> tuple[int, str] | None:
    """Validate with the elements at `way` emptied, attributes too, holding the rest of the document in memory."""
    parser = _pull_parser(f"{{*}}{way[-1]}", event="end")
    above = list(way[-2::-1])
    for chunk in _chunks(data):
        parser.feed(chunk)
        for _, element in parser.read_events():
            if [local_name(parent.tag) for parent in element.iterancestors()] == above:
                element.clear(keep_tail=True)
    return None if schema.validate(parser.close()) else (schema.error_log[0].line, schema.error_log[0].message)


def prune(element: Element) -> None:
    """Remove all that the parser has finished with."""
    while len(element):
        del element[:-1]
        element = element[0]


def line_of(element: Element) -> int:
    line: int = element.sourceline or 0
    if line < _EXACT_LINES:
        return line
    # Further down, libxml2 gives the line on which the next text ends.
    if not element.text and len(element):
        return line_of(element[0])
    return line - str(element.text or element.tail or "").count("\n")


def plain(message: str) -> str:
    """Take the namespaces out of a message of libxml2, unless they are what is wrong."""
    short = _NAMESPACE.sub("", message)
    found = re.match(r"Element '([^']+)': This element is not expected.*[( ]\1[, ]", short)
    return (message if found else short).strip().rstrip(".")


def refusal(error: Any, parser: Any = None) -> UnreadableFile:
    log = parser.feed_error_log if parser is not None else ()
    logged = [entry for entry in log if entry.level >= etree.ErrorLevels.ERROR or "not defined" in entry.message]
    line, message = (logged[0].line, logged[0].message) if logged else (error.lineno, error.msg)
    cause = f"it is not well-formed XML ({plain(message)}). Correct it, or export it again"
    if entity := re.search(r"Entity '(.+)' not defined", message):
        cause = f"it does not hold the text of &{entity[1]};, and entities and DTDs are never fetched. Write it out"
    elif "mismatch" not in message:
        cause = next((said for sign, said in _REFUSALS.items() if re.search(sign, message.lower())), cause)
    return UnreadableFile(f"line {max(line or 1, 1)}: {cause}")


def _chunks(data: IO[bytes]) -> Iterator[bytes]:
    data.seek(0)
    return iter(lambda: data.read(_CHUNK_BYTES), b"")


def _fed(parser: Any, chunks: Iterator[bytes]) -> Iterator[Element]:
    root = None
    for chunk in chunks:
        parser.feed(chunk)
        for _, element in parser.read_events():
            root = element if root is None else root
        if root is not None:
            yield root
