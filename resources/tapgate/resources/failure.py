"""Expected failures, as Dagster should show them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import dagster as dg

from tapgate.core.errors import ConfigError, ContractError, TapgateError


def fail(error: TapgateError) -> NoReturn:
    """Fail the step with the message, and without the trace of where the engine raised it."""
    failure = dg.Failure(str(error), allow_retries=not isinstance(error, ConfigError | ContractError))
    try:
        raise failure from None
    finally:
        failure.__context__ = None  # Dagster would print it even when suppressed


@contextmanager
def expected_failures() -> Iterator[None]:
    try:
        yield
    except TapgateError as error:
        fail(error)
