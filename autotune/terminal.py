"""Tables and progress bars."""

from collections.abc import Iterable, Sequence

import rich.progress
from rich import box
from rich.console import Console
from rich.table import Table


def say(text: str) -> None:
    Console(soft_wrap=True, markup=False, highlight=False).print(text)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*("-" if cell is None else str(cell) for cell in row))
    say(title)
    # A log file has no width to fit.
    Console(width=None if Console().is_terminal else 240, markup=False, highlight=False).print(table)


def progress() -> rich.progress.Progress:
    console = Console(stderr=True)
    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn())
    return rich.progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def settings(config: dict[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())
