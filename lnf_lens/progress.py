"""Progress bars that show in a terminal or a notebook, and never in a log."""

import sys

from tqdm import tqdm


def progress_bar(label: str, total: float) -> tqdm:
    """A bar that appears only if the work outlasts a second, and clears itself."""
    # A notebook paints its standard error red, as if something had failed.
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    stream, hidden = (sys.stdout, False) if in_notebook else (sys.stderr, None)
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    return tqdm(desc=label, total=total, file=stream, disable=hidden, delay=1, leave=False, bar_format=layout)
