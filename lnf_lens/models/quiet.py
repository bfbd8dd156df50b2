"""Keeps the loaders' chatter off the user's screen."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quietly() -> Iterator[None]:
    """Silence logs and warnings, so the caller must ask for each finding, as `read_checkpoint` does of the weights.

    The hub's download bars stay, since it shows them only to a watching user.
    """
    from transformers.utils import logging as hub_logging

    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    hook = hub_logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        hub_logging.set_tqdm_hook(hook)
        logging.disable(disabled)
