"""What a workbook's cell shows, from its value and its number format (ECMA-376, 18.8.31).

The text is as in English-language Excel. A value stays as it is if its format adds nothing, or is
one that is not rendered here: a fraction, an exponent, or a calendar of another locale.
"""

import datetime
import decimal
import functools
import math
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

Moment = datetime.datetime | datetime.date | datetime.time | datetime.timedelta

_TOKEN = re.compile(
    r'"[^"]*"|\[[^]]*\]|[\\_*].|general|am/pm|a/p|y+|m+|d+|h+|s+(?:\.0+)?|.',
    re.IGNORECASE | re.DOTALL,
)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+(?:\.\d+)?)\]")
_COMPARE = {
    "<=": operator.le,
    ">=": operator.ge,
    "<>": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_PADDING = {"0": "0", "#": "", "?": " "}  # what each placeholder shows where there is no digit
# openpyxl's names for the short dates, which Excel shows in the reader's own order.
_SHORT_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July"),
    *("August", "September", "October", "November", "December"),
)
_DAYS = "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"
_DAY_ZERO = datetime.datetime(1899, 12, 31)
_EXACT = decimal.Context(prec=decimal.MAX_PREC, rounding=decimal.ROUND_HALF_UP)


class _Section(NamedTuple):
    """The part of a format between semicolons."""

    tokens: Sequence[str]
    condition: re.Match[str] | None


def shown(value: Any, number_format: str) -> Any:
    """`value` as the cell shows it: the number 7 in the format `0000` is the text `0007`."""
    sections = _parse(_SHORT_DATES.get(number_format, number_format))
    if isinstance(value, Moment):
        text = _format_moment(value, sections[0].tokens)
    elif type(value) is int or (type(value) is float and math.isfinite(value)):
        text = _format_number(value, sections)
    else:
        return value
    return (text or "").strip() or value  # a format may hide a value, which must not be lost


@functools.lru_cache(maxsize=1024)
def _parse(number_format: str) -> list[_Section]:
    parts: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            parts.append([])
        else:
            parts[-1].append(token)
    conditions = (next(filter(None, map(_CONDITION.fullmatch, part)), None) for part in parts)
    return list(map(_Section, parts[:3], conditions))  # a fourth is for text


def _literal(token: str) -> str:
    """The text of a token that is no placeholder."""
    if token.startswith("[$"):  # a currency and a locale, as in [$€-407]
        return token[2:-1].partition("-")[0]
    if len(token) == 1:
        return token
    if token[0] in "[_*":  # a colour or a condition; a gap; a fill
        return ""
    return token[1:-1] if token[0] == '"' else token.removeprefix("\\")


def _section_for(number: float, sections: Sequence[_Section]) -> tuple[Sequence[str], str]:
    """The tokens that apply, and the sign to put before them."""
    sign = "-" if number < 0 else ""
    if sections[0].condition:
        for tokens, condition in sections:
            if not condition or _COMPARE[condition[1]](number, float(condition[2])):
                return tokens, sign
        return [], sign
    if number < 0 and len(sections) > 1:
        return sections[1].tokens, ""
    return sections[2 if number == 0 and len(sections) > 2 else 0].tokens, sign


def _format_number(number: float, sections: Sequence[_Section]) -> str | None:
    tokens, sign = _section_for(number, sections)
    codes = [token.lower() for token in tokens]
    if codes in (["general"], ["@"]) or "e" in codes or ("/" in codes and "?" in codes):
        return None
    if "general" in codes:
        texts = (str(abs(number)) if t.lower() == "general" else _literal(t) for t in tokens)
        return sign + "".join(texts)
    places = [index for index, token in enumerate(tokens) if token in _PADDING]
    if not places:
        return None

    point = tokens.index(".") if "." in tokens else len(tokens)
    whole = [index for index in places if index < point]
    fraction = [index for index in places if index > point]
    commas = [index for index, token in enumerate(tokens) if token == "," and index > places[0]]
    grouping = [index for index in commas if index < places[-1]]
    # A percent sign multiplies by 100, and a comma after the digits divides by 1,000.
    exponent = 2 * tokens.count("%") - 3 * (len(commas) - len(grouping))
    with decimal.localcontext(_EXACT):
        rounded = f"{decimal.Decimal(str(abs(number))).scaleb(exponent):.{len(fraction)}f}"
    digits, _, decimals = rounded.partition(".")
    digits, decimals = digits.lstrip("0"), decimals.rstrip("0")
    sign = sign if digits or decimals else ""

    texts_by_place = dict.fromkeys(commas, "")
    for order, index in enumerate(fraction):
        texts_by_place[index] = decimals[order : order + 1] or _PADDING[tokens[index]]
    if not whole:
        texts_by_place[point] = digits + "."
    elif grouping:
        texts_by_place |= dict.fromkeys(whole, "")
        digits = digits.zfill(sum(tokens[index] == "0" for index in whole))
        texts_by_place[whole[0]] = re.sub(r"\B(?=(\d{3})+$)", ",", digits)
    else:
        for index in reversed(whole):
            count = len(digits) if index == whole[0] else 1  # the first takes all that are left
            texts_by_place[index] = digits[-count:] or _PADDING[tokens[index]]
            digits = digits[:-count]
    return sign + "".join(texts_by_place.get(i, _literal(token)) for i, token in enumerate(tokens))


def _format_moment(value: Moment, tokens: Sequence[str]) -> str | None:
    if isinstance(value, datetime.timedelta):
        if not 0 <= value.days < 1_000_000:
            return None
        moment = _DAY_ZERO + value
    elif isinstance(value, datetime.time):
        moment = datetime.datetime.combine(_DAY_ZERO, value)
    elif isinstance(value, datetime.datetime):
        moment = value
    else:
        moment = datetime.datetime.combine(value, datetime.time())

    codes = [token.lower() for token in tokens]
    if {"general", "e", "g", "b"}.intersection(codes):
        return None
    twelve_hours = "am/pm" in codes or "a/p" in codes
    elapsed = (moment - _DAY_ZERO) // datetime.timedelta(seconds=1)
    units = [code.lstrip("[")[:1] if re.match(r"\[?[ymdhs]", code) else "" for code in codes]
    texts = []
    for index, (token, code, unit) in enumerate(zip(tokens, codes, units, strict=True)):
        # An m is minutes after hours or before seconds, and otherwise the month.
        before, after = "".join(units[:index])[-1:], "".join(units[index + 1 :])[:1]
        if re.fullmatch(r"\[(h+|m+|s+)\]", code):
            texts.append(str(elapsed // {"h": 3600, "m": 60, "s": 1}[unit]).zfill(len(code) - 2))
        elif code in ("am/pm", "a/p"):
            texts.append(token.upper().split("/")[moment.hour >= 12])
        elif code in ("m", "mm") and (before == "h" or after == "s"):
            texts.append(str(moment.minute).zfill(len(code)))
        elif code[0] in "ymdhs":
            texts.append(_part_of(moment, code, twelve_hours))
        else:
            texts.append(_literal(token))
    return "".join(texts)


def _part_of(moment: datetime.datetime, code: str, twelve_hours: bool) -> str:
    """The year, month, day, hour or second, at the length that `code` asks for."""
    letters, _, zeros = code.partition(".")
    unit, length = letters[0], len(letters)
    if unit == "y":
        return f"{moment.year:04}"[0 if length > 2 else 2 :]
    if unit in "md" and length > 2:
        name = _MONTHS[moment.month - 1] if unit == "m" else _DAYS[moment.weekday()]
        return name[:3] if length == 3 else name[0] if letters == "mmmmm" else name
    hour = (moment.hour % 12 or 12) if twelve_hours else moment.hour
    number = {"m": moment.month, "d": moment.day, "h": hour, "s": moment.second}[unit]
    decimals = f".{moment.microsecond:06}"[: len(zeros) + 1] if zeros else ""
    return str(number).zfill(min(length, 2)) + decimals
