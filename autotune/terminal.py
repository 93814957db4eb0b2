"""Text, tables and progress bars that fit the terminal."""

import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import rich.box
import rich.progress
from rich.console import Console
from rich.table import Table

_BOX = rich.box.Box(
    "    \n    \n -- \n" + "    \n" * 5, ascii=True
)  # only a rule under the headings, in ASCII for logs
_GAP = 2  # between columns: a space of padding, and the box's blank divider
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
    """Wraps each line between its words. Rich would also break a long path, which could then not be copied."""
    for line in text.split("\n"):
        print(textwrap.fill(line, _terminal_width(), break_long_words=False, break_on_hyphens=False), flush=True)


def _fits(widths: Sequence[int]) -> bool:
    return sum(widths) + _GAP * len(widths) - 1 <= _terminal_width()


def _side_by_side(columns: Sequence[_Column]) -> list[list[_Column]]:
    """Columns that cannot fit go to a further table, which repeats the first."""
    tables = [[columns[0]]]
    for column in columns[1:]:
        if len(tables[-1]) > 1 and not _fits([one.least_width for one in (*tables[-1], column)]):
            tables.append([columns[0]])
        tables[-1].append(column)
    return tables


def _draw(columns: Sequence[_Column]) -> None:
    """Where room is short, rich may narrow only the first column. It would cut the figures of the others."""
    is_tight = not _fits([column.full_width for column in columns])
    table = Table(box=_BOX, show_edge=False, padding=(0, 1, 0, 0))
    for place, column in enumerate(columns):
        width = column.least_width if is_tight and place > 0 else None
        table.add_column(column.heading, justify="right" if column.is_numeric else "left", width=width, overflow="fold")
    for cells in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*cells)
    Console(width=_terminal_width(), markup=False, emoji=False, highlight=False, force_jupyter=False).print(table)


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A cell of None is a dash, and a column with nothing else is left out."""
    columns = [
        _Column(heading, ["-" if cell is None else str(cell) for cell in cells])
        for heading, cells in zip(headings, zip(*rows, strict=True), strict=False)
        if any(cell not in (None, "") for cell in cells)
    ]
    for number, table in enumerate(_side_by_side(columns) if columns else []):
        say(f"\n{title}" if number == 0 else "")
        _draw(table)


def progress() -> rich.progress.Progress:
    console = Console(stderr=True)
    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn())
    return rich.progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def settings(config: dict[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())
