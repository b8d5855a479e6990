"""Number formatting for reports: no E notation, and no rounding of an imperfect score to 1 or 100%."""

import math
from decimal import Decimal

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_POSITIONAL_EXPONENTS = range(-7, 13)  # Outside this range, a number is written as "1.2 × 10¹⁵".


def format_number(value: float, digits: int = 6, keep_trailing_zeros: bool = False) -> str:
    """Format a number to ``digits`` significant digits, without rounding its integer part."""
    rounded = Decimal(f"{value:.{digits - 1}e}")
    exponent = rounded.adjusted() if value else 0
    if not keep_trailing_zeros:
        rounded = rounded.normalize()
    if exponent not in _POSITIONAL_EXPONENTS:
        text = f"{rounded.scaleb(-exponent)} × 10{str(exponent).translate(_SUPERSCRIPTS)}"
    else:
        text = f"{value:,.0f}" if exponent >= digits else f"{rounded + 0:,f}"
    return text.replace("-", "−")


def format_score(value: float | None) -> str:
    """Format a score to three significant digits below 1 and four above, or more if it would round to 1."""
    if value is None or not math.isfinite(value):
        return "undefined"
    magnitude = abs(value)
    if not magnitude:
        return "0"
    if 0.995 < magnitude < 1 - 1e-12:
        return format_number(value, 1 - math.floor(math.log10(1 - magnitude)), keep_trailing_zeros=True)
    return format_number(value, 4 if magnitude >= 1 - 1e-12 else 3, keep_trailing_zeros=True)


def format_percent(fraction: float, decimals: int = 0) -> str:
    """Format a fraction as a percentage, writing "<1%" and ">99%" for values that would round to 0% and 100%."""
    text = f"{fraction:z.{decimals}%}"  # "z" removes the sign of a negative zero.
    if 0 < fraction < 1 and float(text[:-1]) in (0, 100):
        return f"<{10**-decimals:g}%" if fraction < 0.5 else f">{100 - 10**-decimals:g}%"
    return text.replace("-", "−")
