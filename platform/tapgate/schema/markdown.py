"""Markdown in which a source's names and words stay text, and a table of its fields, types and documentation."""

import re
from collections.abc import Collection, Iterator
from itertools import islice

from tapgate.schema import types as t
from tapgate.schema.description import Array, Either, Leaf, Map, RecordShape, Shape, innermost, type_name

_HEADER = "| Field(path) | Type | Documentation |\n|---|---|---|\n"
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is plain
_BLOCK_MARKER = re.compile(r"^([0-9]+(?=[.)](?: |$))|(?=[#+=>-]))")  # what follows starts a list, heading or quote
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;"})
_LINK = re.compile(r"://|@|www(?:\.|$)", re.IGNORECASE)  # in a table, a dot and a field's name may follow


def markdown_text(text: str) -> str:
    """Put text on one line, so that no part of it renders as a link, an image or markup."""
    return _BLOCK_MARKER.sub(r"\1\\", " ".join(map(_word, text.split())))


def code(text: str) -> str:
    """Make a code span. Escaping is not enough, as GitHub's dialect finds links in text after it is unescaped."""
    shown = _visible(text) or " "
    fence = "`" * (max(map(len, re.findall("`+", shown)), default=0) + 1)
    padding = " " if shown.strip() and (shown[0] in "` " or shown[-1] in "` ") else ""
    return f"{fence}{padding}{shown}{padding}{fence}"


def code_cell(text: str) -> str:
    """Make code for a table, where a bar ends the cell even inside a code span."""
    return r"\|".join(part and code(part) for part in text.split("|"))


def markdown_table(
    shape: Shape, with_root: bool = True, without: Collection[t.FieldPath] = (), most_rows: int | None = None
) -> str:
    """List a shape's fields as a table.

    A record that was seen before gets one row, and its fields are not listed again.
    """
    rows = islice(_rows(shape, "", None, (), without, set()), 0 if with_root else 1, None)
    table = _HEADER + "".join(islice(rows, most_rows))
    return table + (f"\nAnd {more:,} more.\n" if (more := sum(1 for _ in rows)) else "")


def _word(word: str) -> str:
    if _LINK.search(word):
        return code_cell(word)
    return _MARKUP.sub(r"\\\g<0>", _visible(word).translate(_ENTITIES))


def _visible(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _text(text: str) -> str:
    return "<br/>".join(markdown_text(line) for line in text.splitlines() if line.strip())


def _rows(
    shape: Shape,
    label: str,
    doc: str | None,
    path: t.FieldPath,
    without: Collection[t.FieldPath],
    seen: set[RecordShape],
) -> Iterator[str]:
    while isinstance(shape, Array | Map):
        if isinstance(shape, Array):
            label += "[]"
        else:
            label += "\\()" if label.endswith("]") else "()"  # `[]()` is a link
        if shape.null_items:
            label += "?"
        shape = shape.item
    type_doc = shape.doc if isinstance(shape, RecordShape | Leaf) and shape.doc != doc else None
    docs = [_text(text) for text in (doc, type_doc and f"Type: {type_doc}") if text]
    yield f"| {label} | {type_name(shape)} | {'<br/>'.join(docs)} |\n"
    options = shape.options if isinstance(shape, Either) else [shape]
    for option in options:
        if isinstance(record := innermost(option), RecordShape) and record not in seen:
            seen.add(record)
            for member in record.members:
                if (below := (*path, member.name)) not in without:
                    name = f"{label}{'.' if label else ''}{_text(member.name)}{'?' if member.optional else ''}"
                    yield from _rows(member.shape, name, member.doc, below, without, seen)
