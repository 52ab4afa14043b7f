"""Trained weights as a plain transformers folder: a run's final model, and what `rlhf export` writes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.config.build import build
from rlhf.config.schema import ModelConfig
from rlhf.data.scoring_text import ScoringFormat
from rlhf.errors import TrainingError, UserError
from rlhf.models.loading import (
    Source,
    load_classifier,
    load_language_model,
    load_tokenizer,
    quiet_transformers,
    weights_fingerprint,
)
from rlhf.models.lora import add_lora
from rlhf.models.reward_head import add_scorer_lora, shifted_parameter
from rlhf.runs import atomic
from rlhf.runs.manifest import CheckpointState
from rlhf.runs.model_card import model_card
from rlhf.types import Record

Dtype = Literal["float32", "bfloat16", "float16"]


def model_config(state: CheckpointState) -> ModelConfig:
    """Of the model that a checkpoint's run started from."""
    return build(ModelConfig, state["config"]["model"])


def rebuild_model(weights: Mapping[str, Tensor], state: CheckpointState, *, adapter: bool = False) -> PreTrainedModel:
    """The starting model with the trained weights, in float32. LoRA is merged unless `adapter`."""
    config, seed, is_scorer = model_config(state), state["config"]["seed"], state["kind"] == "rm"
    source = Source.of(config)
    if adapter and not config.lora.rank:
        raise UserError("--adapter: this run trained all weights, not a LoRA adapter. Leave the flag out.")
    if adapter and source.base() is not source:
        raise UserError("--adapter: this run started from another adapter, so its own has no base. Leave the flag out.")
    if is_scorer:
        model = load_classifier(source, torch.float32, new_head_seed=seed)
    else:
        model = load_language_model(source, torch.float32)

    # An adapter under the run's own is merged in the run's precision, so that model has no one fingerprint.
    if (
        config.lora.rank
        and source.base() is source
        and weights_fingerprint(model) != state["fingerprints"]["model.name"]
    ):
        raise UserError(f"model.name: {config.name!r} has changed since the adapter was trained on it. Restore it.")

    # Heads go in before peft wraps them, and LoRA's weights after it has made them.
    waiting = _assign(model, {name.removeprefix("model."): tensor for name, tensor in weights.items()})
    (_finish_scorer if is_scorer else _add_stop_ids)(model, state["stage"])
    if config.lora.rank:
        if is_scorer:
            wrapper = add_scorer_lora(model, config.lora, seed, to_save=adapter, revision=config.revision)
        else:
            wrapper = add_lora(model, config.lora, seed, task_type="CAUSAL_LM", revision=config.revision)
        waiting = _assign(model, waiting)
        model = wrapper if adapter else wrapper.merge_and_unload()
    if waiting:
        raise UserError(f"model.name: {config.name!r} has no {min(waiting)}, so it is not the model that was trained.")
    return model


def _finish_scorer(model: PreTrainedModel, stage: Record) -> None:
    model.config.get_text_config().pad_token_id = stage["pad_id"]
    if stage["shift"] and (parameter := shifted_parameter(model)) is not None:
        parameter.data = parameter.data + torch.tensor(stage["shift"]).view_as(parameter)


def _add_stop_ids(model: PreTrainedModel, stage: Record) -> None:
    """A base model that was given a chat template has learned to end its turn with another token than its own."""
    own = model.generation_config.eos_token_id
    own = [] if own is None else [own] if isinstance(own, int) else list(own)
    if new := [token for token in stage.get("stop_ids", ()) if token not in own]:
        model.generation_config.eos_token_id = own + new


def _rebuild_tokenizer(state: CheckpointState) -> PreTrainedTokenizerBase:
    config, stage = model_config(state), state["stage"]
    tokenizer = load_tokenizer(Source.of(config), config.chat_template)
    if state["kind"] == "rm":
        ScoringFormat(**stage["format"]).record_in(tokenizer)
        tokenizer.pad_token_id = stage["pad_id"]
    return tokenizer


def write_model(
    folder: Path,
    weights: Mapping[str, Tensor],
    state: CheckpointState,
    *,
    dtype: Dtype = "float32",
    adapter: bool = False,
) -> None:
    """float32 by default: a short run's changes can be smaller than bf16's spacing."""
    try:
        model = rebuild_model(weights, state, adapter=adapter).to(getattr(torch, dtype))
    except (MemoryError, RuntimeError) as error:  # A CPU that is out of memory raises either.
        raise TrainingError(f"Could not put the model for {folder} together: {error!r}.") from error
    own_settings = getattr(model, "generation_config", None)
    if own_settings is not None and not adapter:
        # Saving refuses settings that it finds inconsistent, and some published models have those.
        model.generation_config = transformers.GenerationConfig()
    try:
        with atomic.new_folder(folder) as partial, quiet_transformers():
            model.save_pretrained(partial)
            if own_settings is not None:
                own_settings.to_json_file(partial / "generation_config.json")
            _rebuild_tokenizer(state).save_pretrained(partial)
            (partial / "README.md").write_text(model_card(state, adapter), encoding="utf-8")
    except (OSError, SafetensorError) as error:
        raise TrainingError(f"Could not write {folder}: {error}. Make room, and run the same command again.") from error


@torch.no_grad()
def _assign(model: PreTrainedModel, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns those that the model has no place for."""
    places = {name: weight for name, weight in model.named_parameters() if name in weights}
    matching = {name for name, weight in places.items() if weight.shape == weights[name].shape}
    for name in matching:
        places[name].data = weights[name].float()
    return {name: tensor for name, tensor in weights.items() if name not in matching}
