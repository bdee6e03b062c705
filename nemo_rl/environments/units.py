"""The unit that an answer ends in. Math-Verify drops some units, so it takes 5 cm for 5 m, and misreads others."""

import re

from nemo_rl.environments.numbers import SCALE

# Each pattern holds the spellings of one unit.
_LENGTHS = ["mm|millimet(er|re)s?", "cm|centimet(er|re)s?", "m|met(er|re)s?", "km|kilomet(er|re)s?"]
_LENGTHS += ["in|inch(es)?", "ft|foot|feet", "yd|yards?", "mi|miles?"]
_MASSES = ["mg|milligrams?", "g|grams?", "kg|kilograms?", "oz|ounces?", "lbs?|pounds?"]
_VOLUMES = ["ml|millilit(er|re)s?", "l|lit(er|re)s?"]
_TIMES = ["s|secs?|seconds?", "mins?|minutes?", "h|hrs?|hours?", "days?", "weeks?", "months?", "years?"]
_UNITS = [*_LENGTHS, *_MASSES, *_VOLUMES, *_TIMES, "cents?", "dollars?"]
# Words in \text{} or after a number, and a power. With no space, as in 5m, letters are variables; 5cm^2 is an area.
_ENDING = re.compile(
    rf"(?:(?P<text>\\(?:text|mathrm|mbox)\s*\{{)|(?<=[\d}}])(?:\\[,;: ]|[ ~]|(?=[mck]m\^)))(?!{SCALE})"
    r"(?P<words>[a-zA-Z /]+)\.?(?(text)\s*\}?)(?:\^\{?(?P<power>[23])\}?)?(?(text)\}?)\s*\Z"
)
_LONGEST_ENDING = 80


def without_unit(text: str) -> str:
    """Removes a known unit from the end, or any words in `\\text{}`. A lone letter there may be a constant, as e is."""
    found = _ending(text)
    return text[: found.start()] if found and (_unit(found) or (found["text"] and len(found["words"]) > 1)) else text


def have_other_units(answer: str, gold: str) -> bool:
    """Whether the two end in different known units. One alone may lack a unit, since a question often implies it."""
    units = _unit(_ending(answer)), _unit(_ending(gold))
    return all(units) and units[0] != units[1]


def _ending(text: str) -> re.Match[str] | None:
    return _ENDING.search(text, max(0, len(text) - _LONGEST_ENDING))


def _unit(ending: re.Match[str] | None) -> tuple[str, str | None] | None:
    """A known unit and its power. Only a length has one, so `2 s^2` is algebra."""
    if not ending:
        return None
    known, word = _LENGTHS if ending["power"] else _UNITS, ending["words"].strip().lower()
    return next(((unit, ending["power"]) for unit in known if re.fullmatch(unit, word)), None)
