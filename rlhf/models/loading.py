"""Models and tokenizers from a hub id or a folder, with errors that name the key."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from rlhf.config.schema.model import ModelConfig
from rlhf.errors import UserError
from rlhf.models.adapters import AdapterMisfit, merge_adapter
from rlhf.models.dithered_casts import dithered_casts
from rlhf.models.fingerprint import may_be_new
from rlhf.models.hybrids import keep_fla_to_16_bits
from rlhf.models.mapped import cast_on_disk, load_mapped
from rlhf.models.multimodal import as_text_model, language_model_class
from rlhf.models.proofs import first_line
from rlhf.models.quantization import BASE_FILE, round_as_in_base_file
from rlhf.runtime.hub import HubUnreachable, cache_if_hub_is_unreachable, held_revision
from rlhf.runtime.seeds import derive_seed
from rlhf.types import Record


@dataclass(frozen=True)
class Source:
    """Where a model comes from, and the config key that said so."""

    key: str
    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    dithers_weights: bool = True
    """False rounds wider weights to the nearest 16-bit number, as transformers does."""
    dithers_adapter: bool = True
    """False merges an adapter to the nearest 16-bit number, as peft does."""

    @property
    def location(self) -> str:
        return os.path.expanduser(self.name)

    @property
    def held_revision(self) -> str | None:
        """In a run, the commit that `revision` stood for when it began."""
        return held_revision(self.name, self.revision, self._find_commit)

    def _find_commit(self) -> str | None:
        """The hub's cache keeps a commit's files in a folder of its name."""
        for name in ("config.json", "adapter_config.json", "tokenizer_config.json"):
            if found := self._file_at(self.revision, name):
                return Path(found).parent.name
        return None

    @classmethod
    def of(cls, config: ModelConfig) -> "Source":
        # A quantised base has to get the same codes as where its adapter is loaded later.
        return cls("model.name", config.name, config.revision, config.trust_remote_code, not config.quantize)

    def load(self, auto_class: Any, **options: object) -> Any:
        """Whatever `auto_class.from_pretrained` gives."""
        with self._explained():
            return auto_class.from_pretrained(
                self.location,
                revision=self.held_revision,
                trust_remote_code=self.trust_remote_code,
                **options,
            )

    def file(self, name: str) -> str | None:
        """The path of one of its files, if it has that."""
        return self._file_at(self.held_revision, name)

    def _file_at(self, revision: str | None, name: str) -> str | None:
        with self._explained():
            return transformers.utils.cached_file(
                self.location,
                name,
                revision=revision,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            )

    def base(self) -> "Source":
        """The model under an adapter, or this one if it is whole."""
        with self._explained():
            found = transformers.utils.find_adapter_config_file(self.location, revision=self.held_revision)
        if found is None:
            return self
        adapter = json.loads(Path(found).read_text(encoding="utf-8"))
        return Source(self.key, adapter["base_model_name_or_path"], adapter.get("revision"), self.trust_remote_code)

    def config(self) -> PreTrainedConfig:
        config = self.base().load(transformers.AutoConfig)
        try:
            config.get_text_config()
        except ValueError:
            raise UserError(f"{self.key}: {self.name!r} is not one model of text. Give a language model.") from None
        return config

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with quiet_transformers(), cache_if_hub_is_unreachable(self.location):
                yield
        except HubUnreachable as error:
            raise UserError(f"{self.key}: cannot load {self.name!r}: {error}") from error
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            cause = first_line(error)[:300]
            if self.name.startswith((".", "/", "~")) and not os.path.isdir(self.location):
                cause = "there is no such folder."
            raise UserError(
                f"{self.key}: cannot load {self.name!r}: {cause}\n"
                "Give a hub id such as distilbert/distilgpt2, or a folder written by save_pretrained. A gated model "
                "needs `hf auth login`, and one with its own code needs trust_remote_code=true beside it."
            ) from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its progress bars and load reports would bury ours. What matters in them is checked here."""
    logs = transformers.utils.logging
    verbosity = logs.get_verbosity()
    had_bars = logs.is_progress_bar_enabled()
    hub_had_bars = not huggingface_hub.utils.are_progress_bars_disabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()
        if had_bars and not hub_had_bars:  # transformers switches the hub's bars along with its own.
            huggingface_hub.utils.disable_progress_bars()


@contextmanager
def seeded(seed: int, purpose: str) -> Iterator[None]:
    """New weights depend on the seed alone, and the caller's generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, purpose))
        yield


def load_tokenizer(source: Source, chat_template: str | None = None) -> PreTrainedTokenizerBase:
    """`chat_template` is Jinja text, a file holding it, or a model to take it from."""
    folder = Path(source.location)
    has_own = not folder.is_dir() or (folder / "tokenizer_config.json").exists()
    tokenizer = (source if has_own else source.base()).load(transformers.AutoTokenizer)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{source.key}: {source.name!r} has no tokenizer. Save one there with save_pretrained.")
    if chat_template is not None:
        tokenizer.chat_template = _read_chat_template(chat_template)
    elif not tokenizer.chat_template and (processors_own := source.base().file("chat_template.json")):
        tokenizer.chat_template = json.loads(Path(processors_own).read_bytes())["chat_template"]
    return tokenizer


def _read_chat_template(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    if os.path.isfile(setting):
        try:
            return Path(setting).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"model.chat_template: {setting} is not in UTF-8. Save it in that encoding.") from None
    template = Source("model.chat_template", setting).load(transformers.AutoTokenizer).chat_template
    if not template:
        raise UserError(f"model.chat_template: {setting!r} has none. Give a chat model or a Jinja file.")
    return template


def context_length(config: PreTrainedConfig) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return None if length == -1 else length  # XLNet's way to say that it has no limit.


def is_classifier(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def load_language_model(source: Source, dtype: torch.dtype, *, mapped: bool = False) -> PreTrainedModel:
    """For text alone: a multimodal checkpoint's other towers are left out.

    A model that is going to be sharded is loaded `mapped`. Its matrices then stay in files, and sharding casts them.
    """
    return as_text_model(load_whole_language_model(source, dtype, mapped=mapped))


def load_whole_language_model(source: Source, dtype: torch.dtype, *, mapped: bool = False) -> PreTrainedModel:
    model, missing = _load(source, language_model_class(source.config()), dtype, mapped)
    if missing:
        raise UserError(
            f"{source.key}: {source.name!r} has no weights for {sorted(missing)[0]}, so it is not a whole causal "
            "language model. Give one that generates text."
        )
    return model


def load_classifier(
    source: Source, dtype: torch.dtype, *, new_head_seed: int | None = None, mapped: bool = False
) -> PreTrainedModel:
    """With a seed, a model that has no one-label head gets a new one. Without, it must have been trained."""
    return as_text_model(load_whole_classifier(source, dtype, new_head_seed=new_head_seed, mapped=mapped))


def load_whole_classifier(
    source: Source, dtype: torch.dtype, *, new_head_seed: int | None = None, mapped: bool = False
) -> PreTrainedModel:
    config = source.config()
    brings_its_own = "AutoModelForSequenceClassification" in getattr(config, "auto_map", {})
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and not brings_its_own:
        raise UserError(
            f"{source.key}: transformers has no classifier for {config.model_type} checkpoints, "
            f"so {source.name!r} cannot be a reward model. Give a model of another family."
        )
    if new_head_seed is None:
        model, missing = _load(source, transformers.AutoModelForSequenceClassification, dtype, mapped)
        if missing:
            raise UserError(
                f"{source.key}: {source.name!r} has no trained {sorted(missing)[0]}, so its scores would be noise. "
                "Give a classifier or a reward model, such as one from `rlhf rm`."
            )
        return model
    with seeded(new_head_seed, "head"):
        auto_class = transformers.AutoModelForSequenceClassification
        # `num_labels=1` would be checked against the old head's problem type, and refused.
        one_label = {"id2label": {0: "LABEL_0"}, "label2id": {"LABEL_0": 0}, "problem_type": None}
        model, missing = _load(source, auto_class, dtype, mapped, **one_label, ignore_mismatched_sizes=True)
    body = f"{model.base_model_prefix}."
    untrained = sorted(name for name in missing if name.startswith(body) and not may_be_new(name))
    if untrained:
        raise UserError(
            f"{source.key}: {source.name!r} has no weights that fit {untrained[0]}, so that part would start from "
            "noise. Give a whole pretrained model."
        )
    return model


def load_value_model(source: Source, dtype: torch.dtype, *, mapped: bool = False) -> PreTrainedModel:
    """A reward model keeps its head. A language model gets one that starts at zero."""
    adapter_file = source.file("adapter_config.json")
    is_scorers_adapter = adapter_file and json.loads(Path(adapter_file).read_bytes()).get("task_type") == "SEQ_CLS"
    if is_scorers_adapter or is_classifier(source.config()):
        # An adapter's head takes the place of the new one.
        model = load_classifier(source, dtype, new_head_seed=0 if is_scorers_adapter else None, mapped=mapped)
        if not isinstance(getattr(model, "score", None), nn.Linear) or model.score.out_features != 1:
            raise UserError(
                f"{source.key}: {source.name!r} cannot value every token. Give a causal language model, or a decoder "
                "reward model with one label."
            )
        return model
    model = load_language_model(source, dtype, mapped=mapped)
    model.score = nn.utils.skip_init(nn.Linear, model.get_output_embeddings().in_features, 1)
    for parameter in model.score.parameters():
        nn.init.zeros_(parameter)
    head = model.get_output_embeddings()
    head_name = next(name for name, module in model.named_modules() if module is head)
    model.set_submodule(head_name, nn.Identity())
    return model


def attention_options(config: PreTrainedConfig) -> Record:
    """For `from_pretrained`. The default attention may drop a soft cap without a word."""
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return {"attn_implementation": "eager"} if is_capped else {}


def _load(
    source: Source, auto_class: type, dtype: torch.dtype, mapped: bool, **options: object
) -> tuple[PreTrainedModel, set[str]]:
    """The model, and the names of the weights that its files lack."""
    base, config = source.base(), source.config()
    if any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config())):
        raise UserError(
            f"{source.key}: {base.name!r} is already quantised, and training needs the weights that it was made from. "
            "Give the original model, which its card usually names. To train that in as little memory, add "
            "model.lora.rank=16 model.quantize=4bit."
        )
    options |= attention_options(config)
    load = partial(base.load, auto_class, dtype=dtype, output_loading_info=True, **options)
    # What was learned on top of 16-bit weights and saved in float32 would be rounded away again.
    loses_bits = dtype != torch.float32 and config.dtype not in (dtype, torch.bfloat16)
    dithers_weights = loses_bits and source.dithers_weights
    with dithered_casts() if dithers_weights else nullcontext():
        model, report = load_mapped(load, dtype) if mapped else load()
    keep_fla_to_16_bits(model)  # Merging an adapter and checking an export both run the model, on a CPU.
    missing = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if base is not source:
        if mapped:
            cast_on_disk(model, dtype, None, to_change=True, is_dithered=dithers_weights)
        if base_file := source.file(BASE_FILE):
            round_as_in_base_file(model, base_file)
        adapters_heads = _merge_adapter(model, source)
        missing = {name for name in missing if name.partition(".")[0] not in adapters_heads}
    dithers_adapter = source.dithers_adapter and base is not source and dtype != torch.float32
    if dtype == torch.float16 or dithers_weights or dithers_adapter:  # For `weights_fingerprint`.
        plain = replace(source, dithers_weights=False, dithers_adapter=False)
        model.rlhf_load_in_bf16 = partial(_load, plain, auto_class, torch.bfloat16, mapped, **options)
    return model, missing


def _merge_adapter(model: PreTrainedModel, source: Source) -> list[str]:
    """So that the starting policy, and with it the reference, includes it. Names the heads that it brought."""
    try:
        with source._explained():
            return merge_adapter(model, source.location, source.held_revision, source.dithers_adapter)
    except AdapterMisfit as misfit:
        raise UserError(
            f"{source.key}: the adapter {source.name!r} does not load whole onto {source.base().name!r} as a "
            f"{type(model).__name__}: {misfit}. Check base_model_name_or_path in its adapter_config.json, or load it "
            "as it was made, call merge_and_unload, and give the model that you save from that."
        ) from misfit
