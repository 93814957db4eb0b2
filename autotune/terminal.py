"""Text, tables and progress bars that fit the terminal."""

import itertools
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import rich.progress
from rich.console import Console

_GAP = "  "
_LONGEST_WORD = 56  # a longer one, such as a path, is broken


class _Column(NamedTuple):
    heading: str
    cells: list[str]

    @property
    def is_numeric(self) -> bool:
        return all(cell[0] in "0123456789+-" for cell in self.cells if cell)

    @property
    def full_width(self) -> int:
        return max(map(len, [self.heading, *self.cells]))

    @property
    def least_width(self) -> int:
        """Text is wrapped between its words, and a figure not at all."""
        unbroken = self.cells if self.is_numeric else " ".join(self.cells).split()
        return min(_LONGEST_WORD, max(map(len, [*self.heading.split(), *unbroken])))


def _terminal_width() -> int:
    """The width is 80 when the output is piped, unless COLUMNS is set."""
    return shutil.get_terminal_size().columns


def say(text: str) -> None:
    """When piped, each line stays whole, so that it can be searched for."""
    for line in text.split("\n"):
        if sys.stdout.isatty():
            line = textwrap.fill(line, _terminal_width(), break_long_words=False, break_on_hyphens=False)
        print(line, flush=True)


def _total(widths: Sequence[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _side_by_side(columns: Sequence[_Column]) -> list[list[_Column]]:
    """Columns that cannot fit go to a further table, which repeats the first."""
    tables = [[columns[0]]]
    for column in columns[1:]:
        if len(tables[-1]) > 1 and _total([one.least_width for one in (*tables[-1], column)]) > _terminal_width():
            tables.append([columns[0]])
        tables[-1].append(column)
    return tables


def _widths(columns: Sequence[_Column]) -> list[int]:
    """Headings are wrapped first, and then the widest cells."""
    widths = [column.full_width for column in columns]
    if _total(widths) > _terminal_width():
        widths = [max(column.least_width, *map(len, column.cells)) for column in columns]
    while _total(widths) > _terminal_width():
        shrinkable = [place for place, column in enumerate(columns) if widths[place] > column.least_width]
        if not shrinkable:
            break
        widths[max(shrinkable, key=widths.__getitem__)] -= 1
    return widths


def _print_row(cells: Sequence[str], columns: Sequence[_Column], widths: Sequence[int]) -> None:
    wrapped = [textwrap.wrap(cell, width, break_on_hyphens=False) for cell, width in zip(cells, widths, strict=True)]
    for line in itertools.zip_longest(*wrapped, fillvalue=""):
        padded = [
            text.rjust(width) if column.is_numeric else text.ljust(width)
            for text, column, width in zip(line, columns, widths, strict=True)
        ]
        print(_GAP.join(padded).rstrip())


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A cell of None is a dash, and a column with nothing else is left out. Rich's tables would break words apart."""
    columns = [
        _Column(heading, ["-" if cell is None else str(cell) for cell in cells])
        for heading, cells in zip(headings, zip(*rows, strict=True), strict=False)
        if any(cell not in (None, "") for cell in cells)
    ]
    for number, table in enumerate(_side_by_side(columns) if columns else []):
        say(f"\n{title}" if number == 0 else "")
        widths = _widths(table)
        _print_row([column.heading for column in table], table, widths)
        _print_row(["-" * width for width in widths], table, widths)
        for cells in zip(*(column.cells for column in table), strict=True):
            _print_row(cells, table, widths)
    sys.stdout.flush()


def progress() -> rich.progress.Progress:
    console = Console(stderr=True)
    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn())
    return rich.progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def settings(config: dict[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())
