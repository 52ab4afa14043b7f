"""What the trainer's model makes of one fixed batch. A checkpoint keeps it, and an exported model is held to it."""

import torch

from rlhf.config.schema import ModelConfig
from rlhf.models.backbone import Backbone
from rlhf.models.distributed import infer
from rlhf.models.loading import Source, context_length, load_tokenizer
from rlhf.models.packing import Example
from rlhf.models.policy import Policy
from rlhf.models.scorer import Scorer
from rlhf.runs.manifest import Probe
from rlhf.runtime.runtime import Runtime
from rlhf.types import ModelInput

# Ordinary text, since on random tokens a model in 16 bits is far less steady.
TEXTS = (
    "The ferry leaves at nine, and the crossing takes about two hours if the sea is calm.",
    "What is 17 + 25? Add the tens and then the ones, which makes 42.",
)
MOST_TOKENS = 24


def probe_rows(model: ModelConfig) -> list[list[int]]:
    source = Source.of(model)
    tokenizer, config = load_tokenizer(source), source.config()
    length = min(MOST_TOKENS, context_length(config) or MOST_TOKENS)
    vocabulary = getattr(config.get_text_config(), "vocab_size", None) or len(tokenizer)
    return [[token % vocabulary for token in tokenizer(text).input_ids[:length]] for text in TEXTS]


def take_probe(model: Backbone, rows: list[list[int]], shift: list[float] | None, runtime: Runtime) -> Probe:
    """Every process must call this together. `shift` is the one that centres a reward model."""
    if isinstance(model, Scorer):
        outputs = torch.cat(infer(model, [model.scoring_example(row) for row in rows], runtime))
        scores, features = outputs[:, 0], outputs[:, 1:]
        values = scores + features @ torch.tensor(shift) if shift else scores
    else:
        values = torch.cat(infer(model, [Example.predicting(ModelInput(row[:1]), row[1:]) for row in rows], runtime))
    return {
        "rows": rows,
        "values": values.tolist(),
        "temperature": model.temperature if isinstance(model, Policy) else 1.0,
        "is_exact": (runtime.device.type, runtime.dtype) == ("cpu", torch.float32),  # A GPU multiplies in TF32.
        "dtype": str(runtime.dtype).removeprefix("torch."),
    }
