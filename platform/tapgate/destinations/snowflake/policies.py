"""A table's policies and tags, from its DDL.

POLICY_REFERENCES shows a policy only to a role with a right on it. GET_DDL shows it to any, as `#unknown_policy`.
"""

import re

from tapgate.destinations.snowflake.names import ours
from tapgate.destinations.sql.session import Policy

ROW_POLICY = "the row access policy"

_QUOTED = r'"(?:[^"]|"")*"'
_QUOTED_OR_TEXT = re.compile(rf"({_QUOTED})|'(?:[^'\\]|\\.|'')*'", re.DOTALL)
_COLUMN = re.compile(rf"\s+({_QUOTED}|\S+)")
_POLICY = re.compile(rf"\bWITH ((?:[A-Z]+ )+?)POLICY ((?:{_QUOTED}|[^\s,;])+)")
_TAGS = re.compile(r"\bWITH TAG \(([^)]*)\)")


def policies_in(ddl: str) -> list[Policy]:
    """Read them from the DDL, which has each column on a line of its own and the table's clauses after them."""
    found = []
    are_columns = True
    for line in _QUOTED_OR_TEXT.sub(r"\1", ddl).splitlines():  # without comments, which may say anything
        are_columns = are_columns and not line.startswith(")")
        start = _COLUMN.match(line) if are_columns else None
        column = None
        if start:
            stored = start[1].strip('"')
            column = ours(stored) or stored
        found += [Policy(f"the {kind.lower()}policy {name}", column) for kind, name in _POLICY.findall(line)]
        for tags in _TAGS.findall(line):  # a tag may carry a masking policy
            found += [Policy(f"the tag {tag.strip(' =')}", column) for tag in tags.split(",")]
    return found
