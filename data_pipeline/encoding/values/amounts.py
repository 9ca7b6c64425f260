"""Numbers with a currency or a percent sign, as in $1,234.56, (12,50 €) and 12%."""

import polars as pl

CURRENCY = (
    r"[A-Z]{0,2}\$|[€£¥¢₹₩₽₺₪₫₱₦₴฿]|kr\.?|Rs\.?|zł|Kč"
    "|USD|EUR|GBP|JPY|CNY|INR|CHF|CAD|AUD|NZD|SGD|HKD|BRL|MXN|SEK|NOK|DKK|PLN|CZK|RUB|TRY|KRW|ZAR"
)
BEFORE = rf"^([-+(]?)({CURRENCY})\s*([-+(]?[0-9.,].*)$"
AFTER = rf"^(.*[0-9.,])\s*({CURRENCY}|%)(\)?)$"
"""The unit is the second group of both, and the other two groups are the number."""
ACCOUNTING_ZERO = rf"^(?:(?:{CURRENCY})\s*-|-\s*(?:{CURRENCY}))$"
"""Spreadsheets show an amount of nothing as a dash."""
IN_BRACKETS = r"^\([0-9][0-9.,]*\)$"
WITH_DECIMAL_POINT = ("$", "£", "¥", "₹", "Rs", "Rs.", "USD", "GBP", "JPY", "CNY", "INR")
"""Beside these, 1,234 is more than a thousand."""


def units_of(text: pl.Series) -> pl.Series:
    """Each cell's currency or percent sign, or null."""
    return text.str.extract(BEFORE, 2).fill_null(text.str.extract(AFTER, 2))


def without_units(text: pl.Series) -> tuple[pl.Series, pl.Series | float]:
    """The bare numbers, and what to divide each by. An amount in brackets is negative."""
    has_unit = text.str.contains(f"{BEFORE}|{AFTER}|{ACCOUNTING_ZERO}|{IN_BRACKETS}").fill_null(False)
    if not has_unit.any():
        return text, 1.0
    bare = text.str.replace(BEFORE, "${1}${3}").zip_with(text.str.contains(BEFORE), text.str.replace(AFTER, "${1}${3}"))
    signed = bare.str.replace(r"^\((.*)\)$", "-${1}").str.replace(ACCOUNTING_ZERO, "0")
    return signed.zip_with(has_unit, text), 1 + 99 * text.str.contains("%", literal=True).cast(pl.Float64)
