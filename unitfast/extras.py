"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Adds the install command to a failed import."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{error.name} is not installed: run pip install '.[{extra}]' in unitfast's folder"
        raise ModuleNotFoundError(message, name=error.name) from error
