"""Errors for bad input, and imports that wait until they are needed or say which extra is missing."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType
from typing import Any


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


def exports(package: str, **modules: str) -> Callable[[str], Any]:
    """A module `__getattr__` that takes each name from the given module of `package`."""

    def load(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return load


@contextmanager
def deferred(module: str, **known: Any) -> Iterator[None]:
    """Within the block, importing this module loads nothing until a name that is not `known` is taken from it."""

    class StandIn(ModuleType):
        def __getattr__(self, name: str) -> Any:
            withdraw()
            return getattr(import_module(module), name)

    def withdraw() -> None:
        if sys.modules.get(module) is stand_in:
            del sys.modules[module]

    stand_in = StandIn(module)
    vars(stand_in).update(known, __file__=None)  # `inspect` asks every loaded module for its file
    sys.modules.setdefault(module, stand_in)
    try:
        yield
    finally:
        withdraw()


def import_extra(module: str, extra: str, need: str) -> Any:
    """A library that one of the package's extras brings. need: the start of the message if it is not installed."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"{need}, which needs {error.name}. Install table2graph with its [{extra}] extra.") from None
