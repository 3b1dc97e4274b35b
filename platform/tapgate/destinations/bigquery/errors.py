"""What BigQuery's refusals mean, by their reason."""

import re

from tapgate.core.errors import DestinationError, TransientError

_PASSING_REASONS = {
    *("rateLimitExceeded", "backendError", "internalError", "badGateway"),
    *("jobRateLimitExceeded", "jobBackendError", "jobInternalError"),
}
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
# These all have the reason `invalidQuery` or `resourcesExceeded`, so only their words tell them apart.
_CONFLICT = re.compile("due to concurrent update|Too many DML statements outstanding", re.IGNORECASE)
_SCHEMA_FAILURE = re.compile(
    "Required field .* cannot be null|is not present in table|Unrecognized name|Name .* not found inside|"
    "cannot be (inserted into|assigned to)",
    re.IGNORECASE,
)
_RIGHTS = (
    "The account needs the role BigQuery Job User on the project, and BigQuery Data Editor on the dataset, or on the "
    "project if Tapgate is to create the dataset. A table with row access policies needs one that grants it "
    "FILTER USING (TRUE), and a column with a policy tag needs Fine-Grained Reader."
)


def refusal(reason: str, message: str, status: int | None = None) -> DestinationError:
    said = f"BigQuery: {' '.join(message.split())[:600].rstrip('.')}."
    if reason in _PASSING_REASONS or (not reason and status in _PASSING_STATUSES):
        return TransientError(f"{said} Run again later.")
    if _CONFLICT.search(message):
        return TransientError(f"{said} Sources that commit at the same time are better off in datasets of their own.")
    if reason == "quotaExceeded":
        step = "Run again once the quota has refilled, and sync less often or raise `checkpoint.seconds`."
    elif status == 401:
        step = "The credentials were not accepted: check `credentials`."
    elif reason == "accessDenied":
        step = _RIGHTS
    elif reason == "notFound" or status == 404:
        step = "Check the project, `location` and `api_endpoint`, and that nobody removed it during the run."
    elif "too many partitions" in message.lower():
        step = "Give `partition_by` a longer unit, such as month(FIELD), and sync with --full-refresh."
    elif "query is too large" in message.lower():
        step = "One commit names every column of its tables. Share the streams out among sources, or `exclude` fields."
    else:
        step = "Mend that and run again."
    return DestinationError(f"{said} {step}")


def is_schema_failure(message: str) -> bool:
    """Tell whether a job failed because the table is no longer as it was read."""
    return bool(_SCHEMA_FAILURE.search(message))
