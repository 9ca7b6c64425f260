"""Notes and progress bars, all on stderr."""

import logging
import sys
from typing import Any

from tqdm import tqdm

log = logging.getLogger("table2graph")


def progress_bar(description: str, total: int, **style: Any) -> tqdm:
    """A bar that redraws often on a terminal, and seldom in a log file."""
    return tqdm(desc=description, total=total, mininterval=0.2 if sys.stderr.isatty() else 15, **style)
