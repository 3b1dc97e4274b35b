"""Ask a server that may never answer."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from tapgate.core.errors import TapgateError

T = TypeVar("T")


def within(seconds: float, subject: str, ask: Callable[[], T]) -> T:
    """Give the answer, or fail after that time. The question must only read, as it is left to itself then."""
    answer: Future[T] = Future()

    def work() -> None:
        try:
            answer.set_result(ask())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if not wait([answer], seconds).done:
        raise TapgateError(f"{subject} gave no answer within {seconds:g} s. Check that it is up, and the network.")
    return answer.result()
