"""The cells of a table, as people write them: numbers, flags, ids and times."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property

import numpy as np

from sb3_neural_td.data.table_files import Table
from sb3_neural_td.encoding.arrays import Tree, as_array, as_tree

TRUE = ("true", "t", "yes", "y", "on", "wahr", "vrai", "verdadero", "vero", "ja", "oui")
FALSE = ("false", "f", "no", "n", "off", "falsch", "faux", "falso", "nein", "non")
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "none", "null")
WORDS = dict.fromkeys(TRUE, 1.0) | dict.fromkeys(FALSE, 0.0) | dict.fromkeys(MISSING, np.nan)
#: Dates that are not in ISO's order. Each may be followed by a time of day.
DATE_FORMATS = ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y")
CLOCK_FORMATS = ("", " %H:%M", " %H:%M:%S")


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(\d*|[1-9]\d{{0,2}}([{thousands}'\u2019\s]\d{{3}})+)"
    return re.compile(rf"[+-]?(?=[{decimal}]?\d){whole}([{decimal}]\d*)?(e[+-]?\d+)?")


#: Numbers, by their decimal mark
NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def _tidy(cell: object) -> str:
    return str(cell).strip().casefold().replace("\N{MINUS SIGN}", "-")


def _marks(text: str) -> list[str]:
    """The decimal marks with which this is a number."""
    return [mark for mark, pattern in NUMBERS.items() if pattern.fullmatch(text)]


class Cells:
    """
    Reads the columns of one table.

    :param numeric: The columns that hold numbers. Together they show which decimal mark the table uses.
    """

    def __init__(self, table: Table, numeric: list[str]) -> None:
        self.table = table
        self.numeric = numeric

    def _text(self, name: str) -> np.ndarray | None:
        """The column, if its cells are single items that are not yet known to be numbers."""
        column = self.table.columns[name]
        if isinstance(column, list | tuple) and any(cell is None or isinstance(cell, str) for cell in column):
            column = np.array(column, object)
        if hasattr(column, "to_numpy"):
            column = column.to_numpy()
        if not isinstance(column, np.ndarray) or column.dtype.kind not in "OU" or column.ndim != 1:
            return None
        return None if len(column) and isinstance(column[0], np.ndarray | list | tuple | Mapping) else column

    def is_text(self, name: str) -> bool:
        return self._text(name) is not None

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The marks of the cells that can be read in only one way. A table without any comma has points."""
        columns = [column for column in map(self._text, self.numeric) if column is not None]
        if not any("," in "".join(map(str, column)) for column in columns):
            return {"."}
        readings = (_marks(_tidy(cell)) for column in columns for cell in set(column))
        return {marks[0] for marks in readings if len(marks) == 1}

    def numbers(self, name: str) -> Tree:
        """NaN stands for an empty cell."""
        text = self._text(name)
        if text is None:
            column = self.table.columns[name]
            return as_tree(column.to_numpy() if hasattr(column, "to_numpy") else column, f"Column {name!r}", len(column))
        if "," not in self._decimal_marks:
            with suppress(ValueError, TypeError):
                return text.astype(np.float64)
        return as_array([self._parse(name, row, _tidy(cell)) for row, cell in enumerate(text)], f"Column {name!r}")

    def _parse(self, name: str, row: int, text: str) -> float | list[float]:
        if text in WORDS:
            return WORDS[text]
        if text.startswith("[") or (text.startswith("(") and ", " in text):  # a vector, as Python or NumPy prints it
            with suppress(ValueError):
                return [float(part) for part in re.findall(r"[^\s,\[\]()]+", text)]
        marks = _marks(text)
        if not marks:
            self.table.refuse(name, row, f"{text!r} is neither a number nor true or false")
        values = {mark: float(re.sub(rf"[^\de+\-{mark}]", "", text).replace(",", ".")) for mark in marks}
        if len(set(values.values())) == 1:
            return values[marks[0]]
        if len(self._decimal_marks) != 1:
            choices = " or ".join(f"{value:g}" for value in values.values())
            self.table.refuse(name, row, f"{text!r} could be {choices}. Write numbers without thousands separators.")
        return values[min(self._decimal_marks)]

    def flags(self, name: str) -> np.ndarray:
        """An empty cell is false if the column marks only what is true."""
        values = np.asarray(self.numbers(name), float)
        if values.size != len(values):
            raise ValueError(f"Column {name!r} must have one flag a row, got shape {values.shape}")
        values = values.ravel()
        if not (values == 0).any():
            values = np.nan_to_num(values)
        bad = (values != 0) & (values != 1)
        if bad.any():
            self.table.refuse(name, int(bad.argmax()), "a flag must be true or false, or 1 or 0")
        return values == 1

    def ids(self, name: str) -> np.ndarray:
        """A number for each distinct cell."""
        cells = [" ".join(str(cell).split()) for cell in np.ravel(self.table.columns[name])]
        for row, cell in enumerate(cells):
            if cell.casefold() in ("", "nan", "none", "<na>"):
                self.table.refuse(name, row, "the episode's id is missing")
        return np.unique(cells, return_inverse=True)[1]

    def times(self, name: str) -> np.ndarray:
        """Numbers, or dates as ``datetime64``."""
        text = self._text(name)
        if text is None:
            times = np.ravel(self.table.columns[name])
        elif _marks(_tidy(text[0])) or _tidy(text[0]) in MISSING:
            times = self.numbers(name)
        else:
            times = self._dates(name, [str(cell).strip() for cell in text])
        if np.isnan(times).any():
            self.table.refuse(name, int(np.isnan(times).argmax()), "the time is missing")
        return times

    def _dates(self, name: str, cells: list[str]) -> np.ndarray:
        forms = [None, *(date + clock for date in DATE_FORMATS for clock in CLOCK_FORMATS)]
        distinct, places = np.unique(cells, return_inverse=True)
        readings = [
            np.array([_date(cell, form) for cell in distinct], "datetime64[us]")[places]
            for form in forms
            if _date(cells[0], form) is not None
        ]
        complete = [dates for dates in readings if not np.isnat(dates).any()]
        if not complete:
            row = max((int(np.isnat(dates).argmax()) for dates in readings), default=0)
            self.table.refuse(name, row, f"{cells[row]!r} is neither a number nor a date such as 2024-01-31")
        if not np.array_equal(np.argsort(complete[0], kind="stable"), np.argsort(complete[-1], kind="stable")):
            row = int(np.argmax(complete[0] != complete[-1]))
            self.table.refuse(name, row, f"{cells[row]!r} could have the day or the month first. Write it as 2024-01-31.")
        return complete[0]


def _date(text: str, form: str | None) -> datetime | None:
    """:param form: None for ISO's. A date with a time zone is given in UTC."""
    try:
        date = datetime.fromisoformat(text.replace("Z", "+00:00")) if form is None else datetime.strptime(text, form)
    except ValueError:
        return None
    offset = date.utcoffset()
    return date if offset is None else date.replace(tzinfo=None) - offset


def whole_if_possible(values: np.ndarray) -> np.ndarray:
    is_whole = (np.abs(values) < 2**53).all() and (values == np.round(values)).all()
    return values.astype(np.int64) if is_whole else values
