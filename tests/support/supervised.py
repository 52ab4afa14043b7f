"""Small real runs of `rlhf sft`, `rm` and `dpo`, and plain transformers scores to hold them to."""

import json

import torch
import transformers

from rlhf.cli.main import main
from tests.support.launch import overrides
from tests.support.tiny import tiny_tokenizer

ANSWERS = [
    {"prompt": "a shared start of some length: one", "completion": " yes"},
    {"prompt": "a shared start of some length: two", "completion": " no, and at some length"},
    {"prompt": "b", "completion": "!"},
    {"prompt": "why?", "completion": " because"},
    {"prompt": "why?", "completion": " why not"},
]
PAIRS = [
    {"prompt": "a shared start of some length: one", "chosen": " good", "rejected": " bad, very bad"},
    {"prompt": "a shared start of some length: two", "chosen": " it is fine", "rejected": " it is not"},
    {"prompt": "b", "chosen": " more of it", "rejected": " more"},
    {"prompt": "why?", "chosen": " because", "rejected": "?"},
    {"prompt": "why?", "chosen": " so", "rejected": " why not"},
]
LABELLED = [row | {"label": label} for row, label in zip(ANSWERS, (True, False, False, True, True), strict=True)]
ROWS = {"sft": ANSWERS, "rm": PAIRS, "dpo": PAIRS}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def command(kind, model, folder, rows=None, **changes):
    """Trains and evaluates on the same rows. Double underscores stand for dots."""
    data = write_rows(folder.parent / f"{kind}.jsonl", rows or ROWS[kind])
    settings = {
        "model.name": str(model),
        "run.dir": str(folder),
        "data.train": data,
        "data.eval": data,
        "data.shuffle": False,
        "train.steps": 2,
        "train.lr": 1e-3,
        "train.max_grad_norm": None,
        "log.wandb.mode": "disabled",
    }
    return [kind, *overrides(settings | {key.replace("__", "."): value for key, value in changes.items()})]


def run(kind, model, folder, rows=None, **changes):
    assert main(command(kind, model, folder, rows, **changes)) == 0
    return folder


def save_encoder(folder, **settings):
    """A masked language model, whose checkpoint has neither a pooler nor a classifier."""
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokenizer = tiny_tokenizer()
    config = transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=0.2, **shape | settings)
    torch.manual_seed(0)
    transformers.BertForMaskedLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def pair_texts(pairs=PAIRS):
    return [pair["prompt"] + pair[side] for pair in pairs for side in ("chosen", "rejected")]


@torch.no_grad()
def plain_scores(folder, texts, auto_class=transformers.AutoModelForSequenceClassification, **options):
    """One padded batch through none of our code."""
    model = auto_class.from_pretrained(folder, **options).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0]


def held_out_scores(folder, step=2):
    return torch.tensor([row["score"] for row in read_rows(folder / f"evals/step-{step:06}.jsonl")])
