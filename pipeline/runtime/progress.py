"""Progress reports and cooperative cancellation. The runner of a task sets the callbacks in the task's context."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

BAR_DELAY_SECONDS = 0.3  # faster work shows no progress bar
TERMINAL_REFRESH_SECONDS = 0.2
LOG_REFRESH_SECONDS = 15

type ProgressCallback = Callable[[float], None]  # receives the argument of `report_progress`

progress_callback: ContextVar[ProgressCallback | None] = ContextVar("progress_callback", default=None)
slot_release_callback: ContextVar[Callable[[], None] | None] = ContextVar("slot_release_callback", default=None)


class Cancelled(BaseException):
    """Raised by `report_progress` in a task whose run has ended."""


def report_progress(fraction: float = 0.0) -> None:
    """Report that a further `fraction` of the current task is complete. Raise Cancelled if its run has ended."""
    if callback := progress_callback.get():
        callback(fraction)


def release_worker_slot() -> None:
    """Let another task start, because the rest of the current one mostly waits and needs little memory."""
    if callback := slot_release_callback.get():
        callback()


def create_progress_bar(title: str, total: float, visible: bool, **tqdm_options: Any) -> tqdm:
    """Return a progress bar on standard error."""
    return tqdm(
        desc=title,
        total=total,
        disable=not visible,
        delay=BAR_DELAY_SECONDS,
        mininterval=TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else LOG_REFRESH_SECONDS,
        miniters=0,
        smoothing=0,
        **tqdm_options,
    )
