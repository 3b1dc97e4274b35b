"""The driver's errors as ours, each with its next step."""

import re

import psycopg

from tapgate.core.errors import DestinationBusyError, DestinationError, TransientError

_RESUMES = "Mend that and run again; the run resumes from its last commit."

# libpq gives no code for a failure to connect.
_REFUSALS = {
    "password|authentication|role .* (does not exist|is not permitted)": "Check the user and password.",
    "database .* does not exist": "Create the database, or correct its name in the URL.",
    "permission denied": "Grant the user CONNECT on the database.",
    "pg_hba": "Allow this user and machine in the server's pg_hba.conf, or set `sslmode` as it demands.",
    "invalid .*value|bad value|certificate|does not support SSL": "Check the destination's parameters.",
}
_NOT_READY = "the database system is|too many (clients|connections)|connection slots"

# A lost connection, a deadlock or serialization failure, a shutdown, a session or lock that timed out.
_TRANSIENT = ("08", "40", "57P01", "57P02", "57P03", "57P05", "25P03", "53300", "55P03")
_RIGHTS = (
    "The user needs TEMPORARY on the database, CREATE on it unless the schema exists, USAGE and CREATE on the schema, "
    "and to own the tables that it loads. Grant what is missing and run again."
)
_VIEWS = "Tapgate drops nothing of yours: drop what depends on the table, run again, and then create it again."
_HIDDEN_ROWS = (
    "Tapgate must see every row of a table to update it. Give its user BYPASSRLS, or run `ALTER TABLE ... NO FORCE ROW "
    "LEVEL SECURITY`, and run again."
)
_ADVICE = {
    "42501": _RIGHTS,
    "2BP01": _VIEWS,
    "25006": "Point the destination at the primary server, as a user who may write.",
    "57014": "If it was a timeout, raise the user's statement_timeout or lower `checkpoint.rows`, and run again.",
    "54011": "Dropped columns count too. Drop the table to load it anew, or `exclude` some fields.",
}
_TOO_BIG = (
    "Records that each fit have added up to a row that does not. `exclude` some fields, or set "
    "`missing_fields: clear`, and run again."
)


def connecting(error: psycopg.Error, label: str, has_connected: bool) -> DestinationError:
    """Explain a failed login. A server that has never answered is likely misspelt, so it is not tried again."""
    text = str(error)
    cause = re.split(r"(?:failed|FATAL): +", text.partition("\n")[0])[-1].rstrip(".")
    start = f"Could not connect to {label}: {cause}."
    if re.search(_NOT_READY, text):
        return TransientError(f"{start} Run again when the server takes connections.")
    for pattern, advice in _REFUSALS.items():
        if re.search(pattern, cause):
            return DestinationError(f"{start} {advice}")
    kind = TransientError if has_connected else DestinationError
    return kind(f"{start} Check the host and port, and that the server is running.")


def working(error: psycopg.Error, label: str, in_a_hurry: bool) -> DestinationError:
    code, found = error.sqlstate or "", error.diag
    cause = (found.message_primary or str(error).partition("\n")[0]).rstrip(".")
    if code == "55P03" and in_a_hurry:
        return DestinationBusyError(f"Another run or program is using {label}. Try again when it has committed.")
    if code.startswith(_TRANSIENT) or (not code and isinstance(error, psycopg.OperationalError)):
        return TransientError(f"Postgres broke off the work on {label}: {cause}. Run again.")
    advice = _ADVICE.get(code) or f"{found.message_hint or ''} {_RESUMES}".lstrip()
    # Other details may quote a row.
    if code in ("2BP01", "0A000") and found.message_detail:
        cause, advice = f"{cause} ({'; '.join(found.message_detail.splitlines())})", _VIEWS
    elif code == "42501" and "row-level security" in cause:
        advice = _HIDDEN_ROWS
    elif code == "54000" and "row is too big" in cause:
        advice = _TOO_BIG
    return DestinationError(f"Postgres refused the work on {label}: {cause}. {advice}")
