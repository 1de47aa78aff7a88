"""Progress bars on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields the function that advances the bar. Without a terminal, one line is printed at the end."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(file=sys.stderr), refresh_per_second=2, redirect_stdout=False) as bars:
        task = bars.add_task(label, total=total)
        yield lambda amount: bars.advance(task, amount)
        bars.update(task, completed=total)


@contextmanager
def no_progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    yield lambda amount: None
