"""The installed versions of packages."""

from importlib.metadata import PackageNotFoundError, version

NOT_INSTALLED = "not installed"


def installed_version(package: str = "table2graph") -> str:
    """table2graph itself need not be installed: `python -m cluster` runs from a clone."""
    try:
        return version(package)
    except PackageNotFoundError:
        return NOT_INSTALLED
