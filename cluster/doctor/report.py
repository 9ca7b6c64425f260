"""The doctor's answer: a list of checks, as a result and as text."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

TEXT_WIDTH = 120


@dataclass(frozen=True)
class Check:
    """The result of one check. The message of a failure names its remedy."""

    name: str
    ok: bool
    message: str


def result_of(checks: Sequence[Check]) -> dict[str, Any]:
    return {"ok": all(check.ok for check in checks), "checks": [asdict(check) for check in checks]}


def describe_checks(result: dict[str, Any]) -> str:
    lines = []
    for check in result["checks"]:
        label = f"{'ok' if check['ok'] else 'FAILED':8}{check['name']:12}"
        margin = " " * len(label)
        for paragraph in check["message"].splitlines():
            lines += textwrap.wrap(
                paragraph,
                TEXT_WIDTH,
                initial_indent=label,
                subsequent_indent=margin,
                break_long_words=False,
                break_on_hyphens=False,
            )
            label = margin
    if result["ok"]:
        lines.append("A job with these flags would run.")
    return "\n".join(lines)


def describe_failure(result: dict[str, Any]) -> str:
    failed = [check["name"] for check in result["checks"] if not check["ok"]]
    return f"these checks failed: {', '.join(failed)}. Fix them, and run 't2g doctor' again."
