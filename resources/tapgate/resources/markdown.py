"""Markdown for Dagster's metadata, in which names and values from a source stay text."""

from collections.abc import Iterable, Sequence

from tapgate.schema.markdown import code, code_cell, markdown_text

__all__ = ["code", "code_cell", "markdown_text", "table"]


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))
