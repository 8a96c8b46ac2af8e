"""Numbers as spreadsheets write them: with separators of thousands, or a decimal comma."""

import re

from warptune.tasks.errors import ShapesError

_ONE_GROUP = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])([0-9]{3})")
_GROUPED = re.compile(r"([+-]?[1-9][0-9]{0,2}([.,'\u2019_\s])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]([0-9]+))?")
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+([eE][+-]?[0-9]+)?")
_ROUNDED = re.compile(r"[+-]?[1-9][.,]([0-9]+)E\+([0-9]{2})")


def plain_number(text: str, what: str, *, whole: bool, delimiter: str) -> str:
    """`text` as Python would write it. Text that is no number comes back for the field to refuse.

    `whole` says that a whole number is expected, and `delimiter` is the table's, which hints at its locale.
    """
    if text.isdigit():
        return text
    text = text.replace("\N{MINUS SIGN}", "-")
    if whole and (rounded := _ROUNDED.fullmatch(text)) and len(rounded[1]) < int(rounded[2]):
        raise ShapesError(f"{what} is {text!r}, which a spreadsheet may have rounded. Write all of its digits.")
    if one := _ONE_GROUP.fullmatch(text):
        return _thousands_or_decimal(text, what, one[1], whole, delimiter)
    if grouped := _GROUPED.fullmatch(text):
        return grouped[1].replace(grouped[2], "") + (f".{grouped[3]}" if grouped[3] else "")
    return text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text


def _thousands_or_decimal(text: str, what: str, mark: str, whole: bool, delimiter: str) -> str:
    thousands, decimal = text.replace(mark, ""), text.replace(mark, ".")
    both_whole = whole and text.endswith("000")
    if mark == "," and whole and (delimiter == "," or not both_whole):
        return thousands
    if mark == "." and delimiter != ";" and not both_whole:
        return decimal
    if mark == "." and whole and not both_whole:
        return thousands
    other = f"{float(decimal):g}" if decimal.endswith("0") else f"{decimal}0"
    raise ShapesError(f"{what} is {text!r}, which is ambiguous. Write {thousands} or {other}.")
