"""Finds the numbers in a text, as people, spreadsheets and LaTeX write them."""

import functools
import unicodedata
from decimal import Context, Decimal, localcontext
from itertools import accumulate
from typing import NamedTuple

import regex

ARITHMETIC = Context(prec=100, traps=[])
"""In which 1/0 is infinite and 0/0 is NaN, where the default context would raise."""
NO_NUMBER = Decimal("NaN")
MAX_FORMULA_LENGTH, MAX_FORMULA_DEPTH = 200, 4

SCALES = {"%": -2, "percent": -2, "per cent": -2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9}
SCALES |= {"trillion": 12, "万": 4, "萬": 4, "亿": 8, "億": 8}
"""Powers of ten."""

DASH = regex.compile(r"[\u2010-\u2013\u2212\ufe63\uff0d]|^\u2014")  # further on, an em dash is punctuation
SIGNS = str.maketrans("\xa0\u2007\u2009\u202f\u2019\u066b\u066c\u066a\uff0e\uff05\uff0f\u2044", "    '.,%.%//")
RESPELLINGS = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in {
        r"\p{Cf}|\\!|\\left|\\right|\^\{?\\circ\}?|\\(?:approx|displaystyle|Omega)(?![a-z])": "",
        r"√ ?(?|(\d+(?:\.\d+)?)|\(([^()]*)\))": r"\\sqrt{\1}",
        r"(?<!\p{L})π(?!\p{L})": r"\\pi",
        r"\\(?:text|math|mbox)[a-z]*\{([^{}]*)\}": r"\1",
        r"\{([,.])\}": r"\1",
        r"\\([%$])": r"\1",
        r"(\\[dtc]?frac) ?(\d) ?(\d)": r"\1{\2}{\3}",
        r"\\[,;: ()\[\]]": " ",
        r"(?<=[\uff10-\uff19])\uff0c(?=[\uff10-\uff19])": ",",
    }.items()
]
VULGAR_FRACTION = regex.compile(r"(\d?) ?([¼-¾⅐-⅞])")
MYRIADS = regex.compile(r"(?:(?P<count>\d{1,4}+)(?P<unit>[万萬亿億]|(?<=[万萬亿億]\d{3,4}))){2,}")
SUPERSCRIPT = regex.compile(r"⁻?[⁰¹²³⁴-⁹]+")

UNIT = r"(?:[\p{Sc}% ]|[A-Z]{3}){0,8}"
FIRST_GROUP = r"(?!0)\d{1,3}"
WITH_POINT = rf"(?:{FIRST_GROUP}(?:[,' ]\d{{3}})+|\d{{1,2}}(?:,\d\d)+,\d{{3}})(?!\d| \d+/|/\d)(?:\.\d+)?"
WITH_COMMA = rf"(?<!\d,)(?:{FIRST_GROUP}(?:[.' ]\d{{3}})+,\d+|{FIRST_GROUP}(?:\.\d{{3}}){{2,}}|\d+,\d+)(?![,.]?\d)"
DIGITS = rf"(?:(?!{FIRST_GROUP},\d{{3}}(?!\d))(?P<european>{WITH_COMMA})|{WITH_POINT}|\d+(?:\.\d+)?|\.\d+)"
FRACTION = r"(?<!\d/)(?:(?P<whole>\d{1,9})\ )?(?P<above>\d++(?:\.\d+)?)(?:/|\ /\ )(?P<below>\d++(?:\.\d+)?)(?![/,]\d)"
POWER = r"\^\{?\(?(?P<power>[-+]?\d{1,3})(?!\d)\)?\}?"
TIMES_TEN = rf"[eE](?P<exponent>[-+]?\d{{1,3}})|\ ?(?:[x*\u00d7\u00b7]|\\times|\\cdot)\ ?(?P<ten>10){POWER}"
SCALE = rf"\ ?(?P<scale>(?i:{'|'.join(SCALES)}))(?![a-z]{{2}})"
ERROR = r"\#[^\s\da-z#]{1,20}0?[!?]|(?i:\#div/0|\#n/a)|\bErr:\d+|1\.\#[A-Z]+\d*"
EXPONENT_OF_A_NAME = r"(?<=\p{L})[\^_]\{?-?\d+\}?"
JOINS_WORDS = r"[.%\d_\p{Latin}\p{Cyrillic}\p{Greek}]"
MINUS = rf"(?<!{JOINS_WORDS})-(?:\p{{Sc}}\ *)?|(?<!\d\ )\b(?i:minus|negative)\ \p{{Sc}}?|[负負]"
NUMBER = regex.compile(
    rf"{EXPONENT_OF_A_NAME}(*SKIP)(*FAIL)|{ERROR}|(?P<minus>{MINUS})?(?!{ERROR})"
    rf"(?:{FRACTION}|(?P<digits>{DIGITS})(?:{TIMES_TEN}|{POWER})?)(?:{SCALE})?(?P<trailing>-{UNIT}[.*]*$)?",
    regex.M,
)
AMOUNT = r"\.?\d[\d.,' ]{0,40}?(?:[eE][-+]?\d{1,3})?"
IN_BRACKETS = regex.compile(rf"{UNIT}\({UNIT}({AMOUNT}%?){UNIT}\){UNIT}")
UNCLEAR_SIGN = regex.compile(rf"^{UNIT}- | -$|\({UNIT}{AMOUNT}{UNIT}\)")

BRACES = r"(?P<braces>\{(?:[^{}]++|(?&braces))*+\})"
BOX_OPENING, BOX_CONTENT = regex.compile(r"\\(?:boxed|fbox)\ ?(?=\{\s*+[^}])"), regex.compile(BRACES)
SEVERAL_VALUES = regex.compile(r"^(?:\\left)?[(\[][^\\]*(?:\\right.)?$|\d,(?:\d\d?|\d{4,})$|=.*[,;].*=")
UNIT_AS_TEXT = regex.compile(r"\\(?:text|math|mbox)[a-z]*\{[^{}\d]*\}(?:\^\{?\d\}?)?")
NUMBER_AND_UNIT = regex.compile(r"[+ ]*(?:[\p{Sc}\p{Han}%°.≈{} 0]|(?<![\d\p{L}])\p{L}{2,}+(?!\d))*+")
"""With 0 for the number. A letter on its own, or against the number, is a variable."""
PLAIN_NUMBER = regex.compile(r"-?[0-9]+(?:\.[0-9]+)?")
FINAL_LINE = regex.compile(r"####[ \t]*+([^\n#]*)")
OPERAND = rf"(?P<operand>\d++(?:\.\d++)?|\\(?:[dtc]?frac|sqrt(?:\[\d\])?|pi)(?![a-z])|{BRACES}|\((?&formula)\))"
OPERATOR = r"(?:[-+*/^]|\\times|\\cdot|\\div)"
FORMULA = regex.compile(rf"(?P<formula>-?{OPERAND}(?:\ ?(?:{OPERATOR}\ ?)?(?&operand))*+)")
NEEDS_LATEX = regex.compile(r"\\(?:[dtc]?frac|sqrt|pi)(?![a-z])")
MAY_TAKE_LONG = regex.compile(r"!|\^(?!\d(?![\d^])|\{-?\d{1,3}\}(?!\^))|\\(?![dtc]?frac|sqrt|pi|times|cdot|div)")


class Number(NamedTuple):
    """50% is 50 at a scale of -2."""

    face: Decimal
    scale: int = 0

    @property
    def value(self) -> Decimal:
        return self.face.scaleb(self.scale, ARITHMETIC) if self.scale else self.face


def marked_answer(text: str) -> str | None:
    r"""What the text itself calls its result: its last `\boxed{...}`, or a number after `####` as in GSM8K."""
    text = text.rpartition("</think>")[2]
    openings = list(BOX_OPENING.finditer(text)) if "\\" in text else []
    if openings and (box := BOX_CONTENT.match(text, openings[-1].end())):
        return _result_in_box(box[0][1:-1].strip())
    lines = FINAL_LINE.findall(text)
    ends_the_text = lines and text.rstrip().endswith(lines[-1].rstrip())  # otherwise it may be a Markdown heading
    if lines and (ends_the_text or NUMBER.fullmatch(lines[-1].strip())) and only_number(lines[-1]):
        return lines[-1]
    return None


def _result_in_box(content: str) -> str:
    """A box holds mathematics, in which 2x, x > 2 and (1,2) are no numbers."""
    result = content.rpartition("=")[2].strip()
    beside = NUMBER.sub("0", _plain(UNIT_AS_TEXT.sub("", result)))
    is_number = NUMBER_AND_UNIT.fullmatch(beside) and not any(map(SEVERAL_VALUES.search, (content, result)))
    return result if is_number else "#N/A"


def last_number(text: str) -> Number | None:
    """A spreadsheet's error, such as #DIV/0!, is NaN, which equals nothing."""
    found = list(NUMBER.finditer(_plain(text)))
    return _number(found[-1]) if found else None


def only_number(text: str) -> Number | None:
    """None unless the text holds exactly one number, whose sign is clear."""
    if PLAIN_NUMBER.fullmatch(text):  # as nearly all are, in a file of many tasks
        return Number(Decimal(text))
    text = _plain(text)
    found = list(NUMBER.finditer(text))
    if len(found) != 1 or UNCLEAR_SIGN.search(text) or "\\" in NUMBER.sub("", text):
        return None
    return number if (number := _number(found[0])).face.is_finite() else None


def _plain(text: str) -> str:
    """With one spelling for each sign, and with a minus for the brackets that accounts put around a negative amount."""
    if "\\" in text or "{" in text or not text.isascii():
        for pattern, replacement in RESPELLINGS:
            text = pattern.sub(replacement, text)
        text = MYRIADS.sub(_added_myriads, VULGAR_FRACTION.sub(_spelt_fraction, text))
        text = SUPERSCRIPT.sub(lambda raised: "^" + unicodedata.normalize("NFKC", raised[0]), text)
        text = _with_last_formula_worked_out(DASH.sub("-", text.strip()).translate(SIGNS))
    return f"-{amount[1]}" if (amount := IN_BRACKETS.fullmatch(text.strip())) else text.strip()


def _spelt_fraction(found: regex.Match[str]) -> str:
    before = f"{found[1]} " if found[1] else found[0][:-1]
    return before + unicodedata.normalize("NFKC", found[2])


def _added_myriads(found: regex.Match[str]) -> str:
    parts = zip(found.captures("count"), found.captures("unit"), strict=True)
    return str(sum(int(count) * 10 ** SCALES.get(unit, 0) for count, unit in parts))


def _with_last_formula_worked_out(text: str) -> str:
    if not NEEDS_LATEX.search(text):
        return text
    end = text[-10 * MAX_FORMULA_LENGTH :]
    formulas = [each for each in FORMULA.finditer(end) if NEEDS_LATEX.search(each[0])]
    if not formulas:
        return text
    start, stop = (len(text) - len(end) + place for place in formulas[-1].span())
    return f"{text[:start]} {_worked_out(formulas[-1][0])}{text[stop:]}"


@functools.lru_cache(4096)
def _worked_out(formula: str) -> str:
    """Its value in digits. Rewards run in the trainer's own loop, so towers of powers and deep nests are not tried."""
    depth = max(accumulate((sign in "({") - (sign in ")}") for sign in formula))
    if len(formula) > MAX_FORMULA_LENGTH or depth > MAX_FORMULA_DEPTH or MAY_TAKE_LONG.search(formula):
        return "#N/A"
    from latex2sympy2_extended import latex2sympy  # math-verify's parser, which takes a second to import

    try:
        value = latex2sympy(formula).evalf(30)
        return str(value) if value.is_Number and value.is_finite else "#N/A"
    except Exception:  # it raises Exception itself for a formula that it cannot parse
        return "#N/A"


def _number(found: regex.Match[str]) -> Number:
    with localcontext(ARITHMETIC):
        if found["above"]:
            face = Decimal(found["whole"] or 0) + Decimal(found["above"]) / Decimal(found["below"])
        elif found["european"]:
            face = Decimal(regex.sub("[.' ]", "", found["digits"]).replace(",", "."))
        else:
            face = Decimal(regex.sub("[,' ]", "", found["digits"])) if found["digits"] else NO_NUMBER
        if found["exponent"] or found["ten"]:
            face = face.scaleb(int(found["exponent"] or found["power"]))
        elif found["power"]:
            face **= int(found["power"])
    negative = found["minus"] or found["trailing"]
    return Number(face.copy_negate() if negative else face, SCALES.get((found["scale"] or "").lower(), 0))
