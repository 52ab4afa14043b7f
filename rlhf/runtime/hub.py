"""Loading from the Hugging Face hub: keeping to one commit of each repository, and noticing that it is unreachable.

Its client would take each file from the newest commit, and retry each for 23 seconds.
"""

import fnmatch
import functools
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger(__name__)

SECONDS_AN_ANSWER_HOLDS = 300
USUAL_VOCABULARIES = {"tokenizer.json", "vocab.json", "vocab.txt"}
LOADED_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "model*.safetensors*", "*.py"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
    *("chat_template.*", "additional_chat_templates/*"),
)
"""Patterns for all that is read of a model with safetensors and one of the usual vocabularies."""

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


def repository_files(name: str, revision: str | None) -> frozenset[str] | None:
    """The names of a model's files at a commit. None for a folder, a branch, or if the hub does not say."""
    from huggingface_hub import constants

    if _is_local(name) or constants.HF_HUB_OFFLINE or not re.fullmatch("[0-9a-f]{40}", revision or ""):
        return None
    return _listed_files(constants.ENDPOINT, name, revision)


@functools.cache
def _listed_files(_endpoint: str, name: str, commit: str) -> frozenset[str] | None:
    from huggingface_hub import HfApi

    try:
        return frozenset(HfApi().list_repo_files(name, revision=commit))
    except Exception:  # Loading will meet the same trouble, and explain it.
        return None


def is_cached(name: str, revision: str | None) -> bool:
    """Whether a model and its tokenizer can load with no request. transformers would ask for each absent file."""
    from huggingface_hub import try_to_load_from_cache

    files = repository_files(name, revision) or ()
    if not fnmatch.filter(files, "model*.safetensors") or USUAL_VOCABULARIES.isdisjoint(files):
        return False
    loaded = [file for pattern in LOADED_FILES for file in fnmatch.filter(files, pattern)]
    return all(isinstance(try_to_load_from_cache(name, file, revision=revision), str) for file in loaded)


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
