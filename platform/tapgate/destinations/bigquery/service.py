"""One dataset behind the API. The client's own retries are off: they last ten minutes and tell nobody."""

import ipaddress
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import google.auth
import requests
from google.api_core.exceptions import Conflict, GoogleAPICallError, NotFound
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError
from google.cloud import bigquery
from google.oauth2 import credentials, service_account

from tapgate.core.errors import ConfigError, DestinationError, TransientError
from tapgate.core.user_input import with_home
from tapgate.destinations.address import Address

ONCE: dict[str, Any] = {"retry": None, "timeout": 60.0}
_FIRST_CONTACT: dict[str, Any] = ONCE | {"timeout": 15.0}


_GIVE_A_KEY = "Set `credentials` to a service account's key file, or to that file's JSON."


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


class Service:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._login = BigQueryLogin(address)
        self.project = self._login.project
        self.label = f"bigquery://{self.project}"
        self.reference = bigquery.DatasetReference(self.project, address.dataset)
        self._dataset: bigquery.Dataset | None = None
        self._has_answered = False

    @cached_property
    def _client(self) -> bigquery.Client:
        return self._login.client()

    @contextmanager
    def calling(self) -> Iterator[bigquery.Client]:
        try:
            yield self._client
        except GoogleAPICallError as error:
            self._has_answered = True
            first = next((detail for detail in error.errors if isinstance(detail, dict)), {})
            raise refusal(first.get("reason", ""), first.get("message") or error.message, error.code) from None
        except (requests.RequestException, TransportError, ConnectionError) as error:
            # An endpoint that has never answered is more likely misspelt than away.
            kind = TransientError if self._has_answered else DestinationError
            place = "Google's login" if isinstance(error, TransportError) else self._login.endpoint or "BigQuery's API"
            raise kind(
                f"No answer came from {place} ({type(error).__name__}). Check the network and `api_endpoint`."
            ) from None
        except GoogleAuthError as error:
            kind = TransientError if error.retryable else DestinationError
            raise kind(
                f"Google did not accept the credentials for BigQuery: {str(error.args[0])[:200].rstrip('.')}. Give "
                "`credentials` a key that is still valid, or run: gcloud auth application-default login"
            ) from None
        self._has_answered = True

    @property
    def location(self) -> str | None:
        """Give the dataset's location, without which a job cannot be found again."""
        return self._dataset.location if self._dataset else self._login.location

    @property
    def account(self) -> str | None:
        """Give the address of the service account whose key is used, if one is."""
        return self._login.account()

    @property
    def has_collation(self) -> bool:
        return bool(self._dataset and self._dataset.to_api_repr().get("defaultCollation"))

    def sql_name(self, table: str) -> str:
        return f"`{self.project}.{self.address.dataset}.{table}`"

    def table_names(self) -> set[str]:
        with self.calling() as client:
            try:
                dataset = self._dataset or self._take(client.get_dataset(self.reference, **_FIRST_CONTACT))
                names = {table.table_id for table in client.list_tables(self.reference, page_size=10_000, **ONCE)}
            except NotFound:
                self._dataset = None
                return set()
        return {name.lower() for name in names} if dataset.is_case_insensitive else names

    def create_dataset(self) -> None:
        if self._dataset:
            return  # which spares the right to create one
        dataset = bigquery.Dataset(self.reference)
        dataset.location = self._login.location
        with self.calling() as client:
            try:
                self._take(client.create_dataset(dataset, **ONCE))
            except Conflict:
                self._take(client.get_dataset(self.reference, **ONCE))

    def _take(self, dataset: bigquery.Dataset) -> bigquery.Dataset:
        wanted = self._login.location
        if wanted and dataset.location.lower() != wanted.lower():
            raise ConfigError(
                f"The BigQuery dataset {dataset.dataset_id} is in {dataset.location}, but `location` says {wanted}. "
                "A dataset cannot move: change or remove `location`, or name another `dataset`."
            )
        self._dataset = dataset
        return dataset

    def table(self, name: str) -> bigquery.Table | None:
        with self.calling() as client:
            try:
                return client.get_table(self.reference.table(name), **ONCE)
            except NotFound:
                return None

    def new_table(self, name: str, details: dict[str, Any]) -> bigquery.Table:
        """Describe a table that is not yet created. `details` are as the API spells them."""
        return bigquery.Table.from_api_repr({"tableReference": self.reference.table(name).to_api_repr(), **details})

    def drop_table(self, name: str) -> None:
        with self.calling() as client:
            client.delete_table(self.reference.table(name), not_found_ok=True, **ONCE)

    def rows(self, sql: str, config: bigquery.QueryJobConfig | None = None) -> Iterator[tuple[Any, ...]]:
        """Run a statement that does no harm when it is repeated, and give its rows."""
        once: dict[str, Any] = {"retry": None, "job_retry": None, "api_timeout": 300.0}
        with self.calling() as client:
            for row in client.query_and_wait(sql, job_config=config, location=self.location, **once):
                yield tuple(row)


# From an address to a client.


class BigQueryLogin:
    def __init__(self, address: Address) -> None:
        options = address.options("location", "credentials", "api_endpoint")
        self.project = unquote(address.parts.netloc)
        if not re.fullmatch(r"([a-z0-9.-]+:)?[a-z][a-z0-9-]*", self.project) or address.parts.path.strip("/"):
            raise ConfigError(
                "Write the BigQuery URL as bigquery://PROJECT, with the project's id. The source sets the `dataset`."
            )
        if not re.fullmatch(r"[A-Za-z0-9_]{1,1024}", address.dataset):
            raise ConfigError(
                f"BigQuery cannot name a dataset {address.dataset!r}. Use ASCII letters, digits and underscores."
            )
        self.location = options.get("location") or None
        if self.location and not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]*", self.location):
            raise ConfigError(f"{self.location!r} is no BigQuery `location`. Give one such as EU or us-central1.")
        self.endpoint = options.get("api_endpoint", "").rstrip("/") or None
        self._is_emulated = self.endpoint is not None and _is_emulator(self.endpoint)
        self._key = options.get("credentials", "").strip()
        self._folder = address.folder

    def client(self) -> bigquery.Client:
        options = {"api_endpoint": self.endpoint} if self.endpoint else None
        return bigquery.Client(self.project, self._credentials(), client_options=options)

    def account(self) -> str | None:
        return getattr(self._credentials(), "service_account_email", None) if self._key else None

    def _credentials(self) -> Any:
        if self._key:
            return _from_key(self._key, self._folder)
        if self._is_emulated:
            return AnonymousCredentials()  # type: ignore[no-untyped-call]
        try:
            return google.auth.default(scopes=bigquery.Client.SCOPE)[0]
        except DefaultCredentialsError:
            raise ConfigError(
                f"No usable Google credentials were found for BigQuery. {_GIVE_A_KEY} Or check "
                "GOOGLE_APPLICATION_CREDENTIALS, or run: gcloud auth application-default login"
            ) from None


def _is_emulator(endpoint: str) -> bool:
    """Tell whether it is an emulator. Refuse one to which a token would cross the network in the clear."""
    try:
        parts = urlsplit(endpoint)
        if parts.hostname and parts.port != 0 and parts.username is None:
            if parts.scheme == "https":
                return False
            if parts.scheme == "http" and (
                parts.hostname == "localhost" or ipaddress.ip_address(parts.hostname).is_loopback
            ):
                return True
    except ValueError:
        pass
    raise ConfigError("`api_endpoint` must be https://HOST, or for an emulator http://127.0.0.1:PORT.")


def _from_key(given: str, folder: Path) -> Any:
    """Load a service account's key. No message quotes it: what looks like a path may be a mangled key."""
    try:
        info = json.loads(given if given.startswith("{") else (folder / with_home(given)).read_bytes())
        if info["type"] == "service_account":
            return service_account.Credentials.from_service_account_info(info)  # type: ignore[no-untyped-call]
        if info["type"] == "authorized_user":
            return credentials.Credentials.from_authorized_user_info(info)  # type: ignore[no-untyped-call]
    except OSError as error:
        raise ConfigError(
            f"The file that `credentials` names cannot be read: {error.strerror}. {_GIVE_A_KEY}"
        ) from None
    except (ValueError, KeyError, TypeError, RuntimeError):
        raise ConfigError(f"`credentials` holds no whole Google key. {_GIVE_A_KEY}") from None
    raise ConfigError(
        "`credentials` takes the key of a service account or a user. For any other kind, remove the setting and name "
        "the file in GOOGLE_APPLICATION_CREDENTIALS."
    )


# What BigQuery's refusals mean, by their reason.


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
