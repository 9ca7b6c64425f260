"""Public names that load on first use, so that training needs no Polars and `t2g --help` no torch."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from data_pipeline.errors import InputError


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
