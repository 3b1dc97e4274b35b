"""Users' own Python, named as `module:object`."""

import importlib
import re
import sys
import traceback
from contextlib import redirect_stdout
from functools import reduce
from pathlib import Path
from typing import Any

from tapgate.core.errors import ConfigError
from tapgate.schema.values import Number

_CAUSES = 5
_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"
OBJECT_NAME = re.compile(f"{_DOTTED}:{_DOTTED}")


def import_object(what: str, name: str, folder: Path) -> Any:
    """Import a user's object by its name. Modules in `folder` are found as well as installed ones."""
    module, _, attribute = name.partition(":")
    if (root := str(folder.absolute())) not in sys.path:
        sys.path.append(root)
    importlib.invalidate_caches()
    try:
        with redirect_stdout(sys.stderr):
            return reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"The {what} {name} cannot be imported: {described(error)}. Put "
            f"{module.replace('.', '/')}.py in {root} or install it, under a name that no other module has."
        ) from None


def import_instance(what: str, name: str, folder: Path) -> Any:
    """Import a user's object by its name. A class is called without arguments."""
    found = import_object(what, name, folder)
    try:
        with redirect_stdout(sys.stderr):
            return found() if isinstance(found, type) else found
    except (Exception, SystemExit) as error:
        raise ConfigError(f"The {what} {name} cannot be made: {described(error)}. Name an instance.") from None


def own_copy(value: Any) -> Any:
    if type(value) is dict:
        return {name: own_copy(item) for name, item in value.items()}
    if type(value) is list:
        return [own_copy(item) for item in value]
    return value.decimal() if type(value) is Number else value


def described(error: BaseException) -> str:
    lines = [line.strip() for line in traceback.format_exception_only(error) if not line.startswith(" ")]
    if isinstance(error, SyntaxError) and error.filename:
        lines.append(f"line {error.lineno} of {error.filename}")
    if isinstance(error, BaseExceptionGroup):
        lines += map(described, error.exceptions[:_CAUSES])
    return "; ".join(lines)
