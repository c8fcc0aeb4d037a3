"""Chooses round values for an axis. `chart/axes.js` does the same as a chart is zoomed."""

import math


def ticks(low: float, high: float, most: int, *, whole: bool = False) -> dict[float, str]:
    """Multiples of 1, 2 or 5 times a power of ten, with their labels. `low` is below `high`."""
    least = max((high - low) / most, 1 if whole else 1e-300)
    power = 10.0 ** math.floor(math.log10(least))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least * 0.999)
    values = [n * gap for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
    return {value: _label(value, gap, max(abs(low), abs(high))) for value in values}


def _label(value: float, gap: float, largest: float) -> str:
    if value == 0:
        return "0"
    if largest >= 1e15 or largest < 1e-3:
        digits, power = f"{value:.9e}".split("e")
        return f"{float(digits):.10g}e{int(power)}"
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if largest >= 10 * scale and gap >= scale / 10:
            return f"{value / scale:.8g}{suffix}"
    return f"{value:,.10g}"
