"""A peft adapter as a starting model. It is merged into its base, and has to give there what peft gives."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.models.loading.multimodal import is_multimodal, text_body
from rlhf.models.verify import first_line, output_disagreement
from rlhf.runtime.precision import rounded

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel

PREFIX = "base_model.model."
"""What peft puts before a weight's name."""


class AdapterMisfit(Exception):
    """The adapter cannot be part of this model. The text says why."""


class _TextOnlyNames(nn.Module):
    """A multimodal model's text half, under the names that it has when `AutoModelForCausalLM` loads only that."""

    base_model_prefix = "model"

    def __init__(self, whole: PreTrainedModel) -> None:
        super().__init__()
        self.config = whole.config.get_text_config()
        self.model: PreTrainedModel = text_body(whole)
        self.lm_head = whole.get_output_embeddings()

    def get_input_embeddings(self) -> nn.Module:
        return self.model.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module | None:
        return self.lm_head


@torch.no_grad()
def merge_adapter(model: PreTrainedModel, location: str, revision: str | None, is_dithered: bool) -> list[str]:
    """Changes `model` in place. Returns the names of the heads that the adapter brought."""
    import peft

    settings = peft.PeftConfig.from_pretrained(location, revision=revision)
    weights = peft.load_peft_weights(location, device="cpu", revision=revision)
    if settings.is_prompt_learning:
        raise AdapterMisfit("it learns a prompt, which cannot be merged into weights")
    _make_room_for_new_tokens(model, weights)
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    was_tied = head is not None and head.weight is embeddings.weight

    target = _TextOnlyNames(model) if _has_text_only_names(model, weights) else model
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # peft warns of tied weights, which are seen to here.
        adapted = _load_whole(target, settings, location, revision)
        _take_head(model, target)
        expected = _probe(model)
        if was_tied and (model.get_input_embeddings(), model.get_output_embeddings()) != (embeddings, head):
            head.weight = nn.Parameter(head.weight.clone())  # Or a change to the one would be merged into both.
        try:
            if is_dithered and model.dtype != torch.float32:
                _merge_with_dither(model)
            adapted.merge_and_unload()
        except (AttributeError, NotImplementedError, ValueError) as error:
            raise AdapterMisfit(f"peft cannot merge it ({first_line(error)})") from error
    _take_head(model, target)
    if was_tied:
        _tie_if_equal(model)
    if problem := output_disagreement(_probe(model), expected, exact=model.dtype == torch.float32):
        raise AdapterMisfit(f"once it is merged, {problem}")
    model.requires_grad_()
    return settings.modules_to_save or []


def _load_whole(model: nn.Module, settings: "PeftConfig", location: str, revision: str | None) -> "PeftModel":
    """peft itself only warns of weights that it finds no place for, or no value."""
    import peft

    has_no_language_head = model.get_output_embeddings() is None  # type: ignore[operator]
    if settings.task_type == "CAUSAL_LM":
        settings.task_type = None  # That wrapper only adds `generate`. Without it, the adapter fits under any head.
    wrapper_class = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(settings.task_type, peft.PeftModel)
    try:
        adapted = wrapper_class(model, settings)
        result = adapted.load_adapter(
            location, "default", torch_device="cpu", revision=revision, strict_adapter_check="ignore"
        )
    except KeyError as error:
        raise AdapterMisfit(f"it lacks the weight {error}") from error
    except (RuntimeError, ValueError) as error:
        raise AdapterMisfit(" ".join(str(error).split())[:300]) from error
    unplaced = [name for name in result.unexpected_keys if not (has_no_language_head and ".lm_head." in name)]
    if unplaced:
        raise AdapterMisfit(f"the model has no place for {len(unplaced)} of its weights, such as {min(unplaced)}")
    if result.missing_keys:
        raise AdapterMisfit(f"it lacks {len(result.missing_keys)} of its weights, such as {min(result.missing_keys)}")
    return adapted.eval()


def _merge_with_dither(model: PreTrainedModel) -> None:
    """peft would round the sum to the nearest 16-bit number, which loses most of a small adapter."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            narrow = {weight: weight.data for weight in layer.get_base_layer().parameters()}
            for weight in narrow:
                weight.data = weight.data.float()
            layer.merge()
            for weight, own_memory in narrow.items():
                weight.data = own_memory.copy_(rounded(weight.data, own_memory.dtype))


def _has_text_only_names(model: PreTrainedModel, weights: Mapping[str, Tensor]) -> bool:
    if not is_multimodal(model.config):
        return False
    in_body = tuple(f"{PREFIX}model.{name}." for name, _ in text_body(model).named_children())
    return any(name.startswith(in_body) for name in weights)


def _take_head(model: PreTrainedModel, target: nn.Module) -> None:
    """peft replaces a head in its parent, and the text half is a second parent."""
    if isinstance(target, _TextOnlyNames) and target.lm_head is not None:
        model.set_output_embeddings(target.lm_head)


def _make_room_for_new_tokens(model: PreTrainedModel, weights: Mapping[str, Tensor]) -> None:
    """An adapter that was trained with added tokens holds the whole of the longer embedding table."""
    embeddings = model.get_input_embeddings()
    own_name = next(name for name, module in model.named_modules() if module is embeddings).rpartition(".")[2]
    endings = (f".{own_name}.weight", f".{own_name}.base_layer.weight")
    rows = [len(weight) for name, weight in weights.items() if name.endswith(endings)]
    if rows and rows[0] != len(embeddings.weight):
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(rows[0], mean_resizing=False)


def _tie_if_equal(model: PreTrainedModel) -> None:
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = torch.equal(embeddings.weight, head.weight)
    if is_tied:
        head.weight = embeddings.weight
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied


def _probe(model: PreTrainedModel) -> Tensor:
    """Log-probabilities of a few tokens, or a scorer's hidden states, since its head may be new."""
    ids = torch.arange(5, 13)[None]
    if model.get_output_embeddings() is None:
        return nn.functional.normalize(text_body(model)(input_ids=ids)[0].float(), dim=-1)
    return model(input_ids=ids, use_cache=False).logits.float().log_softmax(-1)
