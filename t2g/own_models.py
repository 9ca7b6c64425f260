"""A user's own network, by the name `package.module:Class`. This module imports no torch.

A stored name is never enough to import a class. Either the user has named it again, or a package announces it.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from data_pipeline.errors import InputError

ENTRY_POINT_GROUP = "table2graph.networks"
CLASS_NAME = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")

_named: ContextVar[frozenset[str]] = ContextVar("named", default=frozenset())


@cache
def installed_networks() -> dict[str, str]:
    """The class of each entry point, by the entry point's name."""
    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}


def model_name(model: Any) -> str:
    """The name of a model that is given by name or as a class."""
    return f"{model.__module__}:{model.__qualname__}" if isinstance(model, type) else str(model)


def is_own_model(name: str) -> bool:
    return bool(CLASS_NAME.fullmatch(name)) or name in installed_networks()


@contextmanager
def naming(names: Iterable[str]) -> Iterator[None]:
    """Allow these classes to be imported within the block, from the working directory too."""
    classes = set(filter(CLASS_NAME.fullmatch, names))
    here = str(Path.cwd()) if classes else None
    if here and here not in sys.path:
        sys.path.append(here)  # workers get this path, and the `t2g` script does not have the directory on it
    token = _named.set(_named.get() | classes)
    try:
        yield
    finally:
        _named.reset(token)


def require_named(name: str) -> str:
    """The class that the name stands for, as text, if it may be imported."""
    installed = installed_networks()
    if name in installed:
        return installed[name]
    if name not in _named.get() and name not in installed.values():
        raise InputError(
            f"this run's model is the class {name}, and a run folder never imports code by itself. "
            f"If you trust that code, name it again with --model {name}, or model={name!r} in Python."
        )
    return name


def import_class(name: str) -> Any:
    reference = require_named(name)
    try:
        return resolve_name(reference)
    except (AttributeError, ImportError) as error:
        raise InputError(f"--model {name} cannot be imported: {error}. Every node needs it on its path.") from None
