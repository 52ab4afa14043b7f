"""Refuses keys that nothing would read, unless the command goes on with work that has begun with them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf.config.checks import unread_keys
from rlhf.config.load import Request
from rlhf.config.schema.inference import GenerateConfig
from rlhf.config.schema.stages import StageConfig
from rlhf.errors import UserError
from rlhf.runs.folder import RunFolder
from rlhf.runs.migrations import was_a_default
from rlhf.runtime.distributed.failures import from_first_rank


def require_read(requests: Sequence[Request], runs: Mapping[str, Any]) -> None:
    """`runs` are the configs that one command starts. A sweep has a request for each."""
    problems = dict.fromkeys(problem for request in requests for problem in unread_keys(request, runs, was_a_default))
    first = next(iter(runs.values()))
    if problems and not from_first_rank(lambda: {"has_begun": _has_begun(first)})["has_begun"]:
        raise UserError("\n".join([*problems, "Add what it needs, or leave it out. '~KEY' takes back a file's key."]))


def _has_begun(config: object) -> bool:
    if isinstance(config, GenerateConfig):
        return Path(config.generate.output).expanduser().exists()
    if not isinstance(config, StageConfig) or not config.run.dir:
        return False
    folder = Path(config.run.dir).expanduser()
    runs = map(RunFolder, [folder, *folder.glob("*/")])
    return any(run.is_run and run.has_steps() for run in runs)
