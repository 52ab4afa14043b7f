"""What `rlhf eval RUN` takes from a run of `train`."""

from pathlib import Path

from rlhf.config.build import field_types
from rlhf.config.compose import TASK, Request
from rlhf.config.data import SourcesConfig
from rlhf.config.evaluation import EvalConfig
from rlhf.config.layers import Layer, only_known, to_layer
from rlhf.config.schema import TrainConfig
from rlhf.runs.directory import directory_of, names_a_file
from rlhf.runs.folder import RunFolder

# The weights, and so LoRA and the revision, come from the run's folder.
INHERITED = (
    "data",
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
PATH_KEYS = ("train", "eval", "path", "name", "chat_template")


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
            defaults[key] = _seen_from_here(value, directory) if key[-1] in PATH_KEYS else value
    return defaults


def _seen_from_here(value: object, directory: Path) -> object:
    """Paths that start at the run's directory are made absolute."""
    if isinstance(value, list):
        return [_seen_from_here(item, directory) for item in value]
    if isinstance(value, dict):
        return {_seen_from_here(name, directory): _seen_from_here(item, directory) for name, item in value.items()}
    if isinstance(value, str) and directory != Path.cwd() and names_a_file(value, directory):
        return str(directory / value)
    return value
