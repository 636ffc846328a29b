"""Progress with the remaining time: a bar on a terminal, and log lines elsewhere."""

import logging
import sys
from typing import Any

from tqdm import tqdm

_LOG_INTERVAL_SECONDS = 30
_FORMAT = "{desc}: {percentage:3.0f}%{bar} {elapsed} elapsed, {remaining} remaining"

_log = logging.getLogger(__name__)


class _LoggedProgress(tqdm):
    monitor_interval = 0

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:
            _log.info("%s", self)
        return False


def create_progress_bar(
    description: str, total: float, initial: float = 0, is_logged: bool = True
) -> tqdm:
    """A short operation prints nothing, and nor does a process that logs only errors.

    Args:
      is_logged: whether to log the progress if stderr is not a terminal.
    """
    options: dict[str, Any] = {"total": total, "initial": initial, "leave": False, "smoothing": 0}
    if sys.stderr.isatty() and _log.isEnabledFor(logging.WARNING):
        bar_format = _FORMAT.replace("{bar}", " |{bar}|")
        return tqdm(desc=description, bar_format=bar_format, delay=1, miniters=0, **options)
    options |= dict.fromkeys(["delay", "mininterval"], _LOG_INTERVAL_SECONDS)
    bar_format = _FORMAT.replace("{bar}", ",")
    return _LoggedProgress(
        desc=description, bar_format=bar_format, disable=not is_logged, miniters=0, **options
    )
