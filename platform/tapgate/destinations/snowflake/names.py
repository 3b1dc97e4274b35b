"""Tapgate's lower-case names as Snowflake's upper-case ones."""

from tapgate.schema.names import Naming

NAMING = Naming(reserved=frozenset(f"current_{what}" for what in ("date", "role", "time", "timestamp", "user")))


def upper(name: str) -> str:
    """Upper-case a name. A letter whose capital also stands for another (SS for ß) stays, so no two names meet."""
    if name.isascii():
        return name.upper()
    return "".join(char.upper() if char.upper().lower() == char else char for char in name)


def ours(stored: str) -> str | None:
    """Give Tapgate's name, or None for one that it would not give, such as a quoted one in lower case."""
    name = "".join(map(str.lower, stored))  # by letter, or a last Σ would become ς
    return name if upper(name) == stored else None


def quoted(stored: str) -> str:
    return '"' + stored.replace('"', '""') + '"'


def literal(text: str) -> str:
    """Quote text for the options of DDL and PUT, which take no bound values."""
    return "'" + text.replace("\\", "\\\\").replace("'", "''") + "'"
