"""The one place that knows older formats. What an earlier release stored becomes today's here, as it is read.

Opening a folder changes nothing in it. A run that goes on writes today's format from then on.
"""

import re
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import filter as matching
from typing import TypeVar

from rlhf.config.schema.inference import GenerateConfig
from rlhf.config.schema.keys import dotted
from rlhf.config.schema.stages import STAGE_CONFIGS
from rlhf.config.validation import build, to_dict
from rlhf.runs.migrations.pins import Pins, with_values
from rlhf.types import Record

Weight = TypeVar("Weight")


@dataclass(frozen=True)
class Default:
    """A key that is new, or whose default has changed. Commands that have no such key pass over it."""

    key: str
    """It may hold a `*`, as in `reward.*.timeout`."""
    was: object
    """The value that does today what the earlier release did."""
    now: object
    """What the same command gives today."""
    when: Callable[[Record], bool] = lambda config: True
    """Which runs it holds for, from their configs by dotted key."""
    changed_meaning: bool = False
    """The earlier release stored `now` too, and meant `was` by it."""


def _sampled_for_itself(config: Record) -> bool:
    return not (config["rollout.lag"] or config["rollout.engine"] == "vllm" or config["algo.recompute_logprobs"])


def _has(*prefixes: str) -> Callable[[Record], bool]:
    return lambda config: any(value for key, value in config.items() if key.startswith(prefixes))


def _is(key: str, value: str) -> Callable[[Record], bool]:
    return lambda config: config.get(key) == value


def _had_token_weights(config: Record) -> bool:
    is_recipe = config["algo.name"] in ("gspo", "trl_rloo")
    return is_recipe and not config["rollout.lag"] and not _sampled_for_itself(config)


def _dppo_divergence(divergence: str | None) -> Callable[[Record], bool]:
    """None is for the runs whose loss is not given a bound."""

    def holds(config: Record) -> bool:
        has_bound = config["algo.loss.name"] == "dppo" or config["algo.loss.path"]
        return divergence == (config["algo.loss.dppo_divergence"] if has_bound else None)

    return holds


def _is_rl(with_lora: bool) -> Callable[[Record], bool]:
    return lambda config: "algo.name" in config and bool(config["model.lora.rank"]) == with_lora


def _is_dppo_demo(config: Record) -> bool:
    return (config["task"], config["algo.name"]) == ("sentiment", "dppo")


# By the last format that had the old value. A new key needs no line if its default does what was done before.
DEFAULTS = {
    1: [
        Default("algo.correction.kind", was="none", now="auto", when=_sampled_for_itself, changed_meaning=True),
        Default("algo.correction.kind", was="auto", now="none", when=_had_token_weights),
        Default("algo.loss.dppo_delta", was=0.2, now=None, when=_dppo_divergence(None)),
        Default("algo.loss.dppo_delta", was=0.2, now=0.15, when=_dppo_divergence("tv")),
        Default("algo.loss.dppo_delta", was=0.2, now=0.05, when=_dppo_divergence("kl")),
        Default("algo.loss.aggregation", was="token_mean", now="constant", when=_is("algo.name", "dppo")),
        Default("algo.estimator.normalize", was=True, now=False, when=_is("algo.name", "dppo")),
        Default("algo.kl.coef", was=0.15, now=0.02, when=_is_dppo_demo),
        Default("algo.estimator.lam", was=0.95, now=1.0),
        Default("algo.estimator.eps", was=1e-8, now=1e-6, when=_is("algo.name", "maxrl")),
        Default("algo.estimator.shift_negative", was=False, now=True, when=_is("algo.estimator.name", "maxrl")),
        Default("rollout.max_refills", was=0, now=3, when=_is("algo.name", "cispo")),
        Default("score.overlong_fraction", was=0.0, now=0.2, when=_is("algo.name", "cispo")),
        Default("train.lr", was=1e-6, now=None, when=_is_rl(with_lora=False)),
        Default("train.lr", was=1e-5, now=None, when=_is_rl(with_lora=True)),
        Default("train.activation_checkpointing", was=False, now=None),
        Default("train.offload_frozen", was=False, now=None),
        Default("data.migration", was=f"{__name__}.data:Format1Loader", now=None, when=_has("data.train", "data.eval")),
        Default("data.history", was="template", now="auto"),
        Default("log.wandb.project", was="rlhf", now=None),
        Default("log.wandb.samples", was=True, now=False),
        Default("data.overlap", was="keep", now="drop", when=_has("data.eval")),
        Default("algo.loss.mixes_rows", was=True, now=False, when=_has("algo.loss.path")),
        Default("env.max_turns", was=8, now=None),
        Default("env.isolate", was=False, now=None),
        Default("score.failed", was="unscored", now="worst"),
    ],
}
# Data is read more strictly than it was, so a run from before these keys may need them to read its data as it did.
READING_KEYS = ("data.encoding", "data.ignore_columns", "data.control_tokens", "data.decimal_mark")
STORED_CONFIGS: dict[str, type] = {**STAGE_CONFIGS, "generate": GenerateConfig}
TOWER = re.compile(r"model\.model\.(vision_tower|audio_tower|visual|multi_modal_projector|embed_vision|embed_audio)\.")


def upgrade_config(kind: str, stored: Record, stored_format: int) -> tuple[Record, Pins]:
    """The config with all of today's keys, and the pins that let the command which made it go on with it."""
    defaults = [default for last, listed in DEFAULTS.items() if stored_format <= last for default in listed]
    if not defaults:
        return stored, {}
    config = to_dict(build(STORED_CONFIGS[kind], stored))
    stored_keys, values = dotted(stored), dotted(config)

    old_values, pins = {}, {}
    for default in defaults:
        for key in matching(values, default.key):
            stored_default = default.now if default.changed_meaning else default.was
            if (key not in stored_keys or values[key] == stored_default) and default.when(values):
                old_values[key], pins[key] = default.was, default.now
    return with_values(config, old_values), pins


def upgrade_run(record: Record, config: Record) -> tuple[Record, Record]:
    """A run's run.json and config.yaml."""
    if record["format"] == 1:
        unset = [key for key in READING_KEYS if key not in dotted(config)]
        record = record | {"unset": unset}
    config, pins = upgrade_config(record["kind"], config, record["format"])
    return record | {"pins": record.get("pins", {}) | pins}, config


def upgrade_checkpoint(state: Record, stored_format: int) -> Record:
    if stored_format == 1:
        config, _ = upgrade_config(state["kind"], state["config"], stored_format)
        state = state | {"config": config, "earlier_bests": []}
        if state["best"] and state["best"]["merit"] is None:  # The evaluation had changed.
            state |= {"best": None, "earlier_bests": [state["best"]["step"]]}
    return state


def upgrade_study(plan: Record) -> Record:
    """The plan's pins are by arm, so that the runs which have not begun will be like those that have."""
    arms, pins = {}, {}
    for arm, stored in plan["arms"].items():
        arms[arm], added = upgrade_config("train", stored, plan["format"])
        pins[arm] = plan.get("pins", {}).get(arm, {}) | added
    return plan | {"arms": arms, "pins": pins}


def upgrade_generation(note: Record) -> Record:
    """The note beside a file of `rlhf generate`."""
    settings, pins = upgrade_config("generate", note["settings"], note["format"])
    return {"commits": {}} | note | {"settings": settings, "pins": note.get("pins", {}) | pins}


def current_name(stored_name: str, names: Container[str]) -> str:
    """Format 1 may hold a multimodal model as the class of its text half, whose weights have shorter names."""
    if stored_name in names:
        return stored_name
    parts = stored_name.split(".")
    inserted = (".".join([*parts[:depth], "language_model", *parts[depth:]]) for depth in range(3))
    return next((name for name in inserted if name in names), stored_name)


def upgrade_weights(stored: Iterable[tuple[str, Weight]], names: Container[str]) -> Iterator[tuple[str, Weight]]:
    """A checkpoint's tensors, under the `names` of today's model. An optimiser's are named `<weight>:<part>`.

    Format 1 may hold a multimodal model's towers among the trained weights, though text gave them no gradient.
    """
    for stored_name, tensor in stored:
        weight, colon, part = stored_name.partition(":")
        name = current_name(weight, names)
        if name in names or not TOWER.match(name):
            yield name + colon + part, tensor


def is_same_fingerprint(stored: str, current: str) -> bool:
    """Format 1 may have one of a model with its towers or head. That says nothing of today's, and so passes."""
    return stored == current or (stored.startswith("v1:") and current.startswith("v2:"))


def old_default_holds(key: str, config: Record) -> bool:
    """Whether an earlier release would have given its old value to this config, which may be a fork's."""
    defaults = [default for listed in DEFAULTS.values() for default in listed if matching([key], default.key)]
    values = dotted(config)
    return not defaults or any(default.now == values[key] and default.when(values) for default in defaults)


def was_a_default(key: str, value: object) -> bool:
    """A copy of an earlier release's config.yaml spells these out."""
    return any(matching([key], one.key) and one.was == value for listed in DEFAULTS.values() for one in listed)
