"""Progress bars that stay short in a log file."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(description: str, unit: str, **options: Any) -> tqdm:
    """A bar that appears after a second and is cleared at the end."""
    interval = 0.1 if sys.stderr.isatty() else 30
    return tqdm(desc=description, unit=unit, delay=1, mininterval=interval, maxinterval=60, leave=False, **options)
