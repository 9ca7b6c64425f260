"""The error for input that the user can correct, and the wording that such errors share."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input or usage. The message names the place, the cause and the way out."""


class UnreadableColumn(InputError):
    """A column of a type that cannot be read. A command that can leave columns out adds that way out."""


def unreadable(path: object, column: str, content: str) -> UnreadableColumn:
    return UnreadableColumn(f"{path}: column {column!r} holds {content}. Convert it to numbers or text.")


def damage(path: object, error: Exception) -> Exception:
    """The error to raise when a reader fails. One with a system error's number is a fault of the storage instead."""
    return error if getattr(error, "errno", None) else InputError(f"{path} is cut off or damaged: {error}")


def listing(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(repr(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists some when none is near."""
    names = list(known)
    near = get_close_matches(name, names, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"There are {listing(names)}."


def newer_format(path: object, found: object, known: int) -> InputError:
    return InputError(f"{path} has format version {found}; this release reads up to {known}. Upgrade table2graph.")
