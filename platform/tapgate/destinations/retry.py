"""Retries of what fails for a passing cause."""

import math
import random
import time
from collections.abc import Callable
from typing import TypeVar

from tapgate.core.errors import DestinationError, TransientError
from tapgate.destinations.address import Address

PAUSES = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)  # seconds

T = TypeVar("T")


def retried(attempt: Callable[[], T], address: Address, label: str) -> T:
    """Try again after a `TransientError`, and take the address's secrets out of every error."""
    pauses = iter(PAUSES if address.wait_seconds is None else ())
    while True:
        try:
            return attempt()
        except DestinationError as error:
            message = address.redact(str(error))
            pause = next(pauses, None) if isinstance(error, TransientError) else None
            if pause is None:
                raise type(error)(message) from None
        address.observer.warning(f"{label}: trying again in {pause:g} s after this error. {message}")
        for _ in range(math.ceil(pause)):  # a follower's thread can be cancelled only between two sleeps
            time.sleep(min(pause, 1) * random.uniform(1, 1.25))  # so that two runs in conflict do not meet again
