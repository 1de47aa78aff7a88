"""Progress bars on standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from edgekit.exporters.progress import Advance


@contextmanager
def progress_bar(label: str, total: float) -> Iterator[Advance]:
    """Yields the function that advances the bar. Without a terminal, each note is a line, and so is the end."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(file=sys.stderr), refresh_per_second=2, redirect_stdout=False) as bars:
        task = bars.add_task(label, total=total)

        def advance(amount: float, note: str = "", /) -> None:
            bars.update(task, advance=amount, description=f"{label}: {note}" if note else None)
            if note and not bars.console.is_terminal:
                print(f"{label}: {note}", file=sys.stderr, flush=True)

        yield advance
        bars.update(task, completed=total)
