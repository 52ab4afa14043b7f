"""Finds out once that the Hugging Face hub cannot be reached. Its client would retry each file for 23 seconds."""

import functools
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

SECONDS_AN_ANSWER_HOLDS = 300


class HubUnreachable(Exception):
    """The hub does not answer, and its cache on this machine lacks what was asked for."""


@contextmanager
def cache_if_hub_is_unreachable(name: str) -> Iterator[None]:
    """Goes around the loading of `name`, which is a hub id or a folder."""
    from huggingface_hub import constants

    is_local = os.path.exists(name) or name.startswith((".", "/", "~"))
    if is_local or constants.HF_HUB_OFFLINE:
        yield
        return
    period = int(time.monotonic() // SECONDS_AN_ANSWER_HOLDS)
    problem = _connection_problem(constants.ENDPOINT, period)
    if problem is None:
        yield
        return
    constants.HF_HUB_OFFLINE = True
    try:
        yield
    except OSError as error:
        _connection_problem.cache_clear()  # In a notebook, the next try may come with the network repaired.
        raise HubUnreachable(
            f"{constants.ENDPOINT} cannot be reached ({problem}), and the cache has no whole copy. "
            "Check the network, HTTPS_PROXY and HF_ENDPOINT, or give a local path."
        ) from error
    finally:
        constants.HF_HUB_OFFLINE = False


@functools.lru_cache(maxsize=1)
def _connection_problem(endpoint: str, _period: int) -> str | None:
    """Asks once in each period. Any answer will do, even a refusal: the client explains those itself."""
    from huggingface_hub import constants, get_session

    try:
        get_session().head(endpoint, timeout=constants.HF_HUB_ETAG_TIMEOUT, follow_redirects=False)
    except Exception as error:  # The HTTP library, and so the error's type, changes with the client's version.
        logger.info("%s cannot be reached, so only what is cached can load.", endpoint)
        return str(error) or type(error).__name__
    return None
