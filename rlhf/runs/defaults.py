"""The settings that a run brings along when `eval`, `generate`, `chat` or `gradients` is given it as the model."""

import os
import pkgutil
from dataclasses import replace
from pathlib import Path

from rlhf.config.compose import TASK, Request
from rlhf.config.data import SourcesConfig
from rlhf.config.evaluation import EvalConfig
from rlhf.config.experiment import CONFIG_CLASSES
from rlhf.config.hints import field_types
from rlhf.config.layers import Layer, only_known, to_layer
from rlhf.runs.directory import directory_of, with_absolute_paths
from rlhf.runs.folder import RunFolder

# The weights, and so LoRA and the revision, come from the run's folder.
PROMPT_FORMAT = (
    "data.prompt_template",
    "data.system_prompt",
    "data.chat",
    "model.trust_remote_code",
    "model.chat_template",
    "model.chat_template_kwargs",
)
EXPERIMENT = (*PROMPT_FORMAT, "data", "env", "reward", "score", "rollout", "eval.temperature", "eval.samples")
# Sampling through the run's vLLM server would replace the weights that the run may be sampling from.
NOT_INHERITED = (("rollout", "engine"), ("rollout", "vllm"))
DATA_LOCATION = [("data", name) for name in field_types(SourcesConfig)]


def with_model(config_class: type, request: Request, model: str) -> Request:
    """`request` for this model, over the settings of the run that it belongs to."""
    defaults = run_defaults(config_class, Path(os.path.expanduser(model)), request)
    return replace(request, files=(defaults, *request.files)).then({("model", "name"): model})


def run_defaults(config_class: type, model: Path, request: Request) -> Layer:
    """The run's settings, apart from those that the request replaces."""
    run = RunFolder.holding(model)
    if run is None or request.sets(TASK):
        return {}
    kind, stored = run.experiment()
    if kind != "train" and config_class is EvalConfig:
        return {}

    inherited = EXPERIMENT if kind == "train" else PROMPT_FORMAT
    has_other_data = request.sets(("data", "train")) or request.sets(("data", "eval"))
    layer = to_layer(pkgutil.resolve_name(CONFIG_CLASSES[kind]), with_absolute_paths(stored, directory_of(run)))
    defaults = {}
    for key, value in only_known(config_class, layer).items():
        is_inherited = any(".".join(key[:length]) in inherited for length in (1, 2))
        if is_inherited and key[:2] not in NOT_INHERITED and not (has_other_data and key in DATA_LOCATION):
            defaults[key] = value
    return defaults
