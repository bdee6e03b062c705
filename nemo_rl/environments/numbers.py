"""Numbers as people, LaTeX and programs spell them. Math-Verify misreads many, and rounds the rest to six places."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

_LONGEST = 1000  # characters of a number
_ROUNDED_DIGITS = 6  # a decimal with this many may be a rounding
_FLOAT_DIGITS = 15  # a float64 holds this many, and prints up to two more
_SCALES = {"%": Fraction(1, 100), "percent": Fraction(1, 100)} | {
    word: Fraction(1000**power) for power, word in enumerate(("thousand", "million", "billion", "trillion"), 1)
}
SCALE = rf"\s*\\?(?:{'|'.join(_SCALES)})"

_SPACE = r"\\[,;: ]|[~ \u00a0\u2009\u202f]"
_SPACED = re.compile(rf"(?<![\w.^])[1-9]\d{{0,2}}(?:(?:{_SPACE})\d{{3}})+(?![\d/])")
_EXPONENT = re.compile(r"(?<![\w.^])(?:\d+\.?\d*|\.\d+)[eE][-+]?\d{1,3}(?!\w|\.\d)")
_SUPERSCRIPT = re.compile(r"\u207b?[\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_VULGAR = re.compile(r"(\d)?([\u00bc-\u00be\u2150-\u215e])")
_WRAPPER = re.compile(r"\\(?:text(?:bf|rm)?|math(?:bf|rm)|mbox)\s*\{([^{}]*)\}")
_ORNAMENT = re.compile(r"\\?[$\u20ac\u00a3\u00a5\u00b0]|\^\{?\\circ\}?|\\!|\\displaystyle")
_NUMBER = re.compile(
    rf"""(?P<sign>[-+]?)\ ?(?:
        (?P<decimal>(?:[1-9]\d{{0,2}}(?:,\d{{3}})+|\d+)(?:\.\d+)?|\.\d+)(?:[eE](?P<exponent>[-+]?\d{{1,3}}))?
      | (?:(?P<mantissa>\d(?:\.\d+)?)\ ?(?:\\times|\\cdot|[*\u00d7\u00b7])\ ?)?
        10\^[{{(]?(?P<power>[-+]?\d{{1,3}})[)}}]?
      | (?P<start>\d*\.\d*)\\overline\{{(?P<period>\d+)\}}
      | (?:(?P<whole>\d+)\ ?(?=\\)|(?P<spaced_whole>\d+)\ )?
        (?:(?P<slash>\d+\ ?/\ ?\d+)|\\[dt]?frac\ ?(?P<braces>(?:\{{-?\d+\}}|\d)\ ?(?:\{{\d+\}}|\d)))
    )(?:(?P<scale>{SCALE})(?:\ [a-z]{{2,}})?)?""",  # a unit may follow, as in 5 million dollars
    re.VERBOSE,
)


@dataclass(frozen=True)
class Number:
    value: Fraction
    decimal: Decimal | None  # None: it is written as a fraction
    scale: Fraction | None = None  # the factor of a percent sign, or of a word such as million

    @property
    def latex(self) -> str:
        """The number in LaTeX. It is a decimal only if it may be rounded, as Math-Verify assumes of every decimal."""
        if self._may_be_rounded:
            return f"{self.decimal:f}"
        above, below = self.value.as_integer_ratio()
        return str(above) if below == 1 else rf"\frac{{{above}}}{{{below}}}"

    @property
    def _may_be_rounded(self) -> bool:
        return min(self._digits, self._places) >= _ROUNDED_DIGITS

    @property
    def _digits(self) -> int:
        return 0 if self.decimal is None else len(self.decimal.as_tuple().digits)

    @property
    def _places(self) -> int:
        return 0 if self.decimal is None else -int(self.decimal.as_tuple().exponent)

    def equals(self, other: "Number") -> bool:
        """35% is 0.35, and also 35, since a question may ask for the number of percent."""
        if self.scale == other.scale:
            return self._is(other.value) or other._is(self.value)
        ratio = (self.scale or 1) / Fraction(other.scale or 1)
        if self._is(other.value / ratio) or other._is(self.value * ratio):
            return True
        return {self.scale, other.scale} == {None, _SCALES["%"]} and (self._is(other.value) or other._is(self.value))

    def _is(self, value: Fraction) -> bool:
        error = abs(self.value - value)
        if not (error and self._may_be_rounded):
            return not error
        if _FLOAT_DIGITS < self._digits <= _FLOAT_DIGITS + 2:  # such as 0.1 + 0.2, printed
            return error <= abs(value) / 10**_FLOAT_DIGITS
        has_far_more_places = (value * 10 ** (self._places + _ROUNDED_DIGITS)).denominator > 1
        return has_far_more_places and 2 * error * 10**self._places <= 1


def read_number(text: str) -> Number | None:
    """The number that the whole text spells, or None."""
    if len(text) > _LONGEST:
        return None
    text = _WRAPPER.sub(r"\1", _join_groups(text))
    text = " ".join(re.sub(_SPACE, " ", _ORNAMENT.sub("", text).replace("{,}", ",")).split())
    found = _NUMBER.fullmatch(text.removesuffix(".").strip("* "))
    if not found:
        return None
    sign, scale = -1 if found["sign"] == "-" else 1, _SCALES.get((found["scale"] or "").strip("\\ "))
    if found["decimal"] or found["power"]:
        digits = (found["decimal"] or found["mantissa"] or "1").replace(",", "")
        decimal = Decimal(f"{found['sign']}{digits}e{found['exponent'] or found['power'] or 0}")
        return Number(Fraction(decimal), decimal, scale)
    if period := found["period"]:
        places = len(found["start"].partition(".")[2])
        value = Fraction(f"0{found['start']}0") + Fraction(int(period), 10**places * (10 ** len(period) - 1))
        return Number(sign * value, None, scale)
    parts = found["slash"].split("/") if found["slash"] else re.findall(r"\{-?\d+\}|\d", found["braces"])
    above, below = (int(part.strip("{}")) for part in parts)
    whole = int(found["whole"] or found["spaced_whole"] or 0)
    return Number(sign * (whole + Fraction(above, below)), None, scale) if below else None


def respell_symbols(text: str) -> str:
    """Math-Verify stops reading at a superscript or a vulgar fraction. `2{,}5` is LaTeX's decimal comma."""
    text = _SUPERSCRIPT.sub(lambda found: ("^%s" if len(found[0]) == 1 else "^{%s}") % _plain(found[0]), text)
    text = _VULGAR.sub(lambda found: (f"{found[1]} " if found[1] else "") + _plain(found[2]), text)
    text = re.sub(r"(?<!\d)\u2013(?=\d)", "-", text)
    return re.sub(r"(?<=\d)\{,\}(?=\d)(?!\d{3}(?!\d))", ".", text)


def _plain(symbols: str) -> str:
    return unicodedata.normalize("NFKC", symbols).replace("\u2044", "/").replace("\u2212", "-")


def respell_prose(text: str) -> str:
    """Rewrites prose so that Math-Verify finds each number whole, with its sign."""
    text = re.sub(r"(?<![\w$])-(\\?\$)(?=\d)", "-", _join_groups(text))
    return _EXPONENT.sub(_in_full, re.sub(r"(?<=\d) ?x ?(?=10\^)", " * ", text))


def respell_latex(text: str) -> str:
    """Rewrites LaTeX so that Math-Verify reads each number in an expression correctly."""
    text = re.sub(r"\\?%", "", _join_groups(text))
    if re.fullmatch(r"[\d.\s]+", text):  # it would add them up
        return ", ".join(text.split())
    return _EXPONENT.sub(lambda found: found[0] if may_be_eulers(found[0]) else _in_full(found), text)


def may_be_eulers(text: str) -> bool:
    """`2e-1` is 0.2 beside another number, and twice Euler's number less 1 in or beside an expression."""
    return bool(re.fullmatch(r"[2-9]e[-+][1-9]", text))


def places_to_compare(text: str) -> int:
    """Enough decimal places to keep every digit of the text's decimals, and six significant ones of each."""
    fractions = re.findall(r"\.(0*)(\d+)", text)
    return max((len(zeros) + max(len(rest), _ROUNDED_DIGITS) for zeros, rest in fractions), default=_FLOAT_DIGITS)


def _join_groups(text: str) -> str:
    return _SPACED.sub(lambda found: re.sub(r"\D", "", found[0]), text.replace("\u2212", "-"))


def _in_full(found: re.Match[str]) -> str:
    return f"{Decimal(found[0]):f}"
