"""Progress and time left, on standard error or in a notebook's cell."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from html import escape

# The interval between progress lines if standard error is not a terminal.
LOG_INTERVAL_SECONDS = 15
REFRESH_INTERVAL_SECONDS = 0.5


@contextmanager
def track_progress(title: str, total: int, show: bool = True) -> Iterator[Callable[..., None]]:
    """Report progress within a `with` block.

    Parameters
    ----------
    title : str
    total : int
        The number of steps.
    show : bool
        If False, nothing is printed.

    Yields
    ------
    callable
        `advance(steps=1)`, to call as steps complete.
    """
    from rich.console import Console

    console = Console(stderr=True)
    if not (show and total):
        yield lambda steps=1: None
    elif console.is_jupyter:
        with _display_notebook_bar(title, total) as advance:
            yield advance
    elif console.is_terminal:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        columns = (
            TextColumn(title),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
        )
        with Progress(
            *columns,
            console=console,
            transient=True,
            refresh_per_second=1 / REFRESH_INTERVAL_SECONDS,
            speed_estimate_period=3600,
        ) as bar:
            task = bar.add_task(title, total=total)
            bar.advance(task, 0)
            yield lambda steps=1: bar.advance(task, steps)
    else:
        yield _make_progress_reporter(
            title, total, LOG_INTERVAL_SECONDS, lambda _, text: print(text, file=sys.stderr, flush=True)
        )


@contextmanager
def _display_notebook_bar(title: str, total: int) -> Iterator[Callable[..., None]]:
    """Show a bar that is cleared at the end. Rich's bar would require ipywidgets."""
    from IPython.display import DisplayHandle

    def build_bundle(completed: int, text: str) -> dict[str, str]:
        bar = f'<progress value="{completed}" max="{total}"></progress>'
        return {"text/plain": text, "text/html": f"{bar} {escape(text)}"}

    handle = DisplayHandle()
    handle.display(build_bundle(0, f"{title} 0/{total}"), raw=True)
    try:
        yield _make_progress_reporter(
            title,
            total,
            REFRESH_INTERVAL_SECONDS,
            lambda completed, text: handle.update(build_bundle(completed, text), raw=True),
        )
    finally:
        handle.update({"text/plain": "", "text/html": ""}, raw=True)


def _make_progress_reporter(
    title: str, total: int, interval_seconds: float, report: Callable[[int, str], None]
) -> Callable[..., None]:
    """Return `advance`, which calls `report(completed, text)` at most once in `interval_seconds`."""
    start_time = last_report_time = time.monotonic()
    completed = 0

    def advance(steps: int = 1) -> None:
        nonlocal completed, last_report_time
        completed += steps
        now = time.monotonic()
        if now > last_report_time + interval_seconds and completed < total:
            last_report_time = now
            remaining = timedelta(seconds=round((now - start_time) * (total - completed) / completed))
            report(completed, f"{title} {completed}/{total}, {remaining} left")

    return advance
