"""One dataset behind the API. The client's own retries are off: they last ten minutes and tell nobody."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import requests
from google.api_core.exceptions import Conflict, GoogleAPICallError, NotFound
from google.auth.exceptions import GoogleAuthError, TransportError
from google.cloud import bigquery

from tapgate.core.errors import ConfigError, DestinationError, TransientError
from tapgate.destinations.address import Address
from tapgate.destinations.bigquery.errors import refusal
from tapgate.destinations.bigquery.login import BigQueryLogin

ONCE: dict[str, Any] = {"retry": None, "timeout": 60.0}
_FIRST_CONTACT: dict[str, Any] = ONCE | {"timeout": 15.0}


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
