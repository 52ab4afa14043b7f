"""What `rlhf eval RUN` takes from a run of `train`."""

from pathlib import Path

from rlhf.config.compose import TASK, Request
from rlhf.config.data import SourcesConfig
from rlhf.config.evaluation import EvalConfig
from rlhf.config.hints import field_types
from rlhf.config.layers import Layer, only_known, to_layer
from rlhf.config.schema import TrainConfig
from rlhf.runs.directory import PATH_KEYS, directory_of, seen_from_here
from rlhf.runs.folder import RunFolder

# The weights, and so LoRA and the revision, come from the run's folder.
INHERITED = (
    "data",
    "env",
    "reward",
    "score",
    "rollout",
    "eval.temperature",
    "eval.samples",
    "model.trust_remote_code",
    "model.chat_template",
    "model.chat_template_kwargs",
)
DATA_LOCATION = [("data", name) for name in field_types(SourcesConfig)]


def run_defaults(model: Path, request: Request) -> Layer:
    """The settings of the run that `model` belongs to, apart from those that the request replaces."""
    run = RunFolder.holding(model)
    if run is None or request.sets(TASK):
        return {}
    kind, stored = run.experiment()
    if kind != "train":
        return {}

    has_other_data = request.sets(("data", "train")) or request.sets(("data", "eval"))
    directory, defaults = directory_of(run), {}
    for key, value in only_known(EvalConfig, to_layer(TrainConfig, stored)).items():
        is_inherited = any(".".join(key[:length]) in INHERITED for length in (1, 2))
        if is_inherited and not (has_other_data and key in DATA_LOCATION):
            defaults[key] = _with_absolute_paths(value, key[-1], directory)
    if directory != Path.cwd():  # A server's command may hold relative paths anywhere.
        for name, server in stored.get("env", {}).get("mcp", {}).items():
            defaults["env", "mcp", name, "cwd"] = str(directory / Path(server["cwd"] or ".").expanduser())
    return defaults


def _with_absolute_paths(value: object, key: str, directory: Path) -> object:
    if isinstance(value, list):
        return [_with_absolute_paths(item, key, directory) for item in value]
    if isinstance(value, dict):
        return {name: _with_absolute_paths(item, name, directory) for name, item in value.items()}
    return seen_from_here(value, directory) if isinstance(value, str) and key in PATH_KEYS else value
