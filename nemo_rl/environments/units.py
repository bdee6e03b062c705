"""The unit that an answer ends in. Math-Verify drops it, and would take 5 cm for 5 m."""

import re

_NAMES = {
    "mm": "millimet(er|re)",
    "cm": "centimet(er|re)",
    "m": "met(er|re)",
    "km": "kilomet(er|re)",
    "in": "inch(es)?",
    "ft": "foot|feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram",
    "oz": "ounce",
    "lb": "lb|pound",
    "ml": "millilit(er|re)",
    "l": "lit(er|re)",
    "s": "sec|second",
    "min": "min|minute",
    "h": "hr|hour",
    "day": "day",
    "week": "week",
    "month": "month",
    "year": "year",
    "cent": "cent",
    "dollar": "dollar",
}
# A lone letter right after a number, as in 5m, is a variable.
_ENDING = re.compile(r"[\d}](?:(?:\s|~|\\[,;: ])*\\(?:text|mathrm|mbox)\s*\{\s*| )([a-zA-Z]{1,12})\.?\s*\}?\Z")


def have_other_units(answer: str, gold: str) -> bool:
    """Only if both end in a unit that is known here, since a question often implies its own."""
    units = _unit(answer), _unit(gold)
    return all(units) and units[0] != units[1]


def _unit(text: str) -> str | None:
    word = found[1].lower() if (found := _ENDING.search(text[-80:])) else ""
    return next((unit for unit, name in _NAMES.items() if re.fullmatch(f"{unit}|({name})s?", word)), None)
