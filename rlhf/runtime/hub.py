"""Loading from the Hugging Face hub: keeping to one commit of each repository, and noticing that it is unreachable.

Its client would take each file from the newest commit, and retry each for 23 seconds.
"""

import functools
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger(__name__)

SECONDS_AN_ANSWER_HOLDS = 300

_commits: ContextVar[dict[str, str] | None] = ContextVar("commits", default=None)


class HubUnreachable(Exception):
    """The hub does not answer, and its cache on this machine lacks what was asked for."""


@contextmanager
def holding_commits(known: Mapping[str, str]) -> Iterator[None]:
    """Inside, a repository stays at the commit that `known` gives, or at which it is first found."""
    token = _commits.set(held_commits() | dict(known))
    try:
        yield
    finally:
        _commits.reset(token)


def held_commits() -> dict[str, str]:
    """By `commit_key`."""
    return dict(_commits.get() or {})


def commit_key(name: str, revision: str | None) -> str:
    return f"{name}@{revision or 'main'}"


def held_revision(name: str, revision: str | None, find_commit: Callable[[], str | None]) -> str | None:
    """The revision to load `name` at."""
    commits, key = _commits.get(), commit_key(name, revision)
    if commits is None or _is_local(name):
        return revision
    if key not in commits and (commit := find_commit()):
        commits[key] = commit
    return commits.get(key, revision)


def held_data_revision(name: str) -> str | None:
    """The same for a data set. The key has its address on the hub, since a model may have the same name."""
    if _is_local(name):
        return None
    return held_revision(f"hf://datasets/{name}", None, lambda: _newest_data_commit(name))


def _newest_data_commit(name: str) -> str | None:
    from huggingface_hub import HfApi, constants

    return None if constants.HF_HUB_OFFLINE else HfApi().dataset_info(name, expand=["sha"]).sha


def _is_local(name: str) -> bool:
    return os.path.exists(name) or name.startswith((".", "/", "~"))


@contextmanager
def cache_if_hub_is_unreachable(name: str) -> Iterator[None]:
    """Goes around the loading of `name`, which is a hub id or a folder."""
    from huggingface_hub import constants

    needs_hub = not _is_local(name) and not constants.HF_HUB_OFFLINE
    period = int(time.monotonic() // SECONDS_AN_ANSWER_HOLDS)
    problem = _connection_problem(constants.ENDPOINT, period) if needs_hub else None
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
