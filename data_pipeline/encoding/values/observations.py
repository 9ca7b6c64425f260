"""What each task notes of its own rows, in a form that travels as JSON and is merged in the order of the rows."""

from collections import Counter
from typing import Any


class Observations:
    """An attribute's type decides how it is merged.

    Numbers, lists and counters add up, and sets are united. The first message stays, as does a flag that is set.
    A dict is merged key by key, and an object by its own `merge`. Anything else is a setting, which all tasks share.
    """

    def findings(self) -> dict[str, Any]:
        """The state as plain JSON values."""
        return _plain(vars(self))

    def merge(self, findings: dict[str, Any]) -> None:
        """Take in the `findings` of the rows that come next."""
        _merged(vars(self), findings)


def _plain(value: Any) -> Any:
    if isinstance(value, str | int | float | list):
        return value
    if isinstance(value, set):
        return sorted(value)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return value.findings() if hasattr(value, "findings") else None


def _merged(own: Any, found: Any) -> Any:
    if isinstance(own, str | bool):
        return own or found
    if isinstance(own, int | float | list):
        own += found
    elif isinstance(own, set | Counter):
        own.update(found)
    elif isinstance(own, dict):
        own.update({key: _merged(own[key], each) for key, each in found.items()})
    elif found is not None:
        own.merge(found)
    return own
