"""Progress bars that show in a terminal or a notebook, and never in a log."""

import sys

from tqdm import tqdm


def progress_bar(label: str, total: float) -> tqdm:
    """A bar that appears only if the work outlasts a second, and clears itself."""
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    return tqdm(desc=label, total=total, disable=not watched, delay=1, leave=False, bar_format=layout)
