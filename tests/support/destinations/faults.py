"""Failures at the steps of a commit."""

from contextlib import ExitStack, contextmanager
from itertools import count
from unittest import mock

from tapgate.core.errors import DestinationError
from tapgate.destinations.sql.session import Check

LOST = "The connection was lost."


@contextmanager
def around_each_step(dataset, wrapper):
    def wrapped(name, step):
        return lambda *arguments, **options: wrapper(name, lambda: step(*arguments, **options), arguments)

    with ExitStack() as patches:
        for owner, name in dataset.backend.steps_of_a_commit():
            patches.enter_context(mock.patch.object(owner, name, wrapped(name, getattr(owner, name))))
        yield


def stores_a_load(steps):
    return any(isinstance(step, str) and "_tapgate_loads" in step.lower() for step in steps)


def lands(dataset, name, arguments):
    is_last = name == dataset.backend.steps_of_a_commit()[-1][1]
    return is_last and (dataset.backend.session_class is None or stores_a_load(arguments[1]))


@contextmanager
def failing_from(dataset, number):
    """Fails the step with that number and all after it, as a kill would. Gives their names."""
    calls, failed = count(), []

    def fail(name, step, _):
        if next(calls) < number:
            return step()
        failed.append(name)
        raise DestinationError(LOST)

    with around_each_step(dataset, fail):
        yield failed


@contextmanager
def failing_at_the_end(dataset):
    """When all else of the commit is done: in SQL, as the last statement of its transaction."""

    def fail(name, step, arguments):
        if not lands(dataset, name, arguments):
            return step()
        if dataset.backend.session_class is None:
            raise DestinationError(LOST)
        arguments[1].append(Check("SELECT 1", 2, LOST))
        return step()

    with around_each_step(dataset, fail):
        yield


@contextmanager
def losing_the_answer(dataset, error=DestinationError, for_good=False):
    """The commit lands and then fails. `for_good` fails every later step too."""
    failed = []

    def fail(name, step, arguments):
        if failed and for_good:
            raise error(LOST)
        result = step()
        if not failed and lands(dataset, name, arguments):
            failed.append(name)
            raise error(LOST)
        return result

    with around_each_step(dataset, fail):
        yield failed
