"""A workbook's cell as the text that Excel shows. Dates are in ISO order, since their look depends on the machine."""

import datetime
import decimal
import re
from typing import Any

# Excel keeps 15 digits, and rounds halves away from zero.
_DIGITS = 15
_ROUNDING = decimal.Context(prec=400, rounding=decimal.ROUND_HALF_UP)
# A workbook stores control characters in this form, and openpyxl leaves them so.
_ESCAPED = re.compile("_x(00[01][0-9A-Fa-f])_")
_LITERAL = r'(?:"[^"]*"|\\.|\[\$[^\]]*\]|[_*].|[$€£¥% ])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})([#,]*0+)(?:\.(0+))?({_LITERAL})")


def cell_text(value: Any, number_format: str) -> str:
    if isinstance(value, str):
        return re.sub("\r\n?", "\n", _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value))
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float):
        return _number_text(value, number_format)
    codes = re.sub(r'"[^"]*"|\\.|\[\$[^\]]*\]|\[[a-z]{3,}\]', "", number_format.lower())
    clock = "seconds" if "s" in codes else "minutes"
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ", clock) if "h" in codes else value.date().isoformat()
    if isinstance(value, datetime.time):
        return value.isoformat(clock)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        sign = "-" if value.days < 0 else ""
        return f"{sign}{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if clock == "seconds" else "")
    return "" if value is None else str(value)


def _number_text(value: float, number_format: str) -> str:
    """Apply leading zeros, decimals, thousands, a percent sign and a unit. Any other format gives the plain number."""
    number = decimal.Decimal(str(value) if isinstance(value, int) else f"{value:.{_DIGITS}g}")
    if not (found := _NUMBER_FORMAT.fullmatch(number_format.partition(";")[0])):
        return f"{number:f}" if abs(number.adjusted()) <= 20 else f"{number:E}"
    before, whole, decimals, after = found.groups("")
    if "%" in re.sub(r'"[^"]*"|\\.', "", before + after):
        number *= 100
    rounded = _ROUNDING.quantize(number, decimal.Decimal(1).scaleb(-len(decimals)))
    width = whole.count("0") + (len(decimals) + 1 if decimals else 0)
    digits = format(rounded.copy_abs(), f"0{width}{',' if ',' in whole else ''}f")
    return ("-" if rounded < 0 else "") + f"{_literal_text(before)}{digits}{_literal_text(after)}".strip()


def _literal_text(codes: str) -> str:
    """Take quoted text, an escaped character and a currency's sign as they are, and drop what only pads the cell."""
    return re.sub(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].', r"\1\2\3", codes)
