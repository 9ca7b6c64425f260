"""Keep a user's text from running as a formula when a spreadsheet opens a file that we wrote."""

import pyarrow as pa
import pyarrow.compute as pc

FORMULA = r"(?s)^\s*(=|[-+@].)"
NUMBER = r"^[-+][\d.,]+([eE][-+]?\d+)?$"
"""A signed number starts as a formula does, but a spreadsheet reads it as the number that it is."""


def guarded(cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """The cells, with an apostrophe before each text that a spreadsheet would run."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if cells.type not in (pa.string(), pa.large_string(), pa.string_view()):
        return cells
    cells = cells.cast(pa.large_string())
    would_run = pc.and_not(pc.match_substring_regex(cells, FORMULA), pc.match_substring_regex(cells, NUMBER))
    return pc.if_else(would_run, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)


def guarded_text(text: str) -> str:
    return guarded(pa.array([text]))[0].as_py()


def unguarded_text(text: str) -> str:
    """The text that `guarded_text` was given."""
    if text.startswith("'") and guarded_text(text[1:]) == text:
        return text[1:]
    return text
