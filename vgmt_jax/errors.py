"""The exception for invalid input, and helpers for its messages."""

import contextlib
from collections.abc import Iterator, Sequence


class UserError(ValueError):
    """Invalid input. The message is one line that names the file, the line and the cause."""


def format_list(items: Sequence[object], max_items: int = 3) -> str:
    """Joins the first `max_items` items with commas, and marks any omission."""
    text = ", ".join(map(str, items[:max_items]))
    return f"{text}, ..." if len(items) > max_items else text


@contextlib.contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Turns the import error of an optional library into the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        command = f"pip install '.[{extra}]'"
        raise UserError(f"this needs {error.name}: in a checkout, run `{command}`") from None
