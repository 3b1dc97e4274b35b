"""The connector's errors as Tapgate's, each with its next step."""

from snowflake.connector import errors

from tapgate.core.errors import DestinationError, TransientError

_BUSY = (
    errors.BadGatewayError,
    errors.GatewayTimeoutError,
    errors.InternalServerError,
    errors.OtherHTTPRetryableError,
    errors.RequestTimeoutError,
    errors.ServiceUnavailableError,
    errors.TooManyRequests,
)
_NETWORK = (errors.OperationalError, errors.RequestExceedMaxRetryError, OSError)
_HTTP = 290_000  # the connector adds the status to this
_PASSING = {
    603,  # an internal error
    625,  # a lock was not given in time
    250_002,  # the connection is closed
    390_111,  # the session is gone
    390_112,  # the session has expired
    390_114,  # its token has expired
    *(_HTTP + status for status in (408, 429, 500, 502, 503, 504)),
}
_NO_WAREHOUSE = 606
_NO_RIGHT = (2003, 2043, 3001)  # Snowflake does not tell a missing object from a hidden one


def login_error(error: Exception, label: str, was_reached: bool) -> DestinationError:
    """Explain a failed login. An account that has never answered is likely misspelt, so it is not waited for."""
    if _is_passing(error) or (was_reached and isinstance(error, _NETWORK)):
        return TransientError(f"{label} is not available: {_cause(error)} Run again later.")
    if isinstance(error, _NETWORK) or not isinstance(error, errors.DatabaseError):
        return DestinationError(
            f"{label} cannot be reached: {_cause(error)} Check the account in the URL (ORG-ACCOUNT), and the network."
        )
    return DestinationError(
        f"{label} refused the login: {_cause(error)} Check the user, the password or key, and `role`."
    )


def statement_error(error: Exception, label: str) -> DestinationError:
    number = getattr(error, "errno", None)
    if _is_passing(error) or isinstance(error, _NETWORK):
        return TransientError(f"{label} did not finish a request: {_cause(error)} Run again later.")
    if number == _NO_WAREHOUSE:
        return DestinationError(
            f"{label} has no warehouse to run on. Set the destination's `warehouse` to one on which its role has USAGE."
        )
    if number in _NO_RIGHT:
        return DestinationError(
            f"{label} refused a request: {_cause(error)} Check the database's name and `role`. The role needs USAGE on "
            "the database, CREATE SCHEMA there or USAGE and CREATE TABLE (or CREATE ICEBERG TABLE) on the schema, and "
            "to own the tables that it loads."
        )
    return DestinationError(f"{label} refused a request: {_cause(error)} Put that right, and run again.")


def _is_passing(error: Exception) -> bool:
    return isinstance(error, _BUSY) or getattr(error, "errno", None) in _PASSING


def _cause(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") + "."
