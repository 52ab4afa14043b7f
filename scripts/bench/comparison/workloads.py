"""The benchmark's workloads. Both trainers take their prompts, reward and settings from here."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6
# The weights in linear layers: (the body's, the head's).
WEIGHTS = {
    DISTILGPT2: (6 * 12 * 768**2, 50257 * 768),
    SMOLLM2: (30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536), 49152 * 576),
}


@dataclass(frozen=True)
class Workload:
    model: str
    prompt_form: str
    prompts: int
    group_size: int
    new_tokens: int
    peer_micro_batch: int
    steps: int = 3
    peer_steps: int | None = None  # Fewer, where one takes minutes.
    kl_coef: float = 0.04
    # One group in this many has rewards that differ; the rest have nothing to learn from.
    informative_every: int = 1
    # Many stop ids make lengths roughly geometric, whatever the model writes.
    extra_stop_ids: tuple[int, ...] = ()
    # With more than one, each has exactly `new_tokens`, and a tool is called between them.
    turns: int = 1


WORKLOADS = {
    "short": Workload(DISTILGPT2, "opening", 16, 4, 24, peer_micro_batch=16, steps=4),
    "chat": Workload(SMOLLM2, "question", 4, 8, 128, peer_micro_batch=4),
    "long": Workload(SMOLLM2, "few_shot", 2, 8, 64, peer_micro_batch=2, steps=4, peer_steps=2),
    "sparse": Workload(SMOLLM2, "question", 4, 8, 128, peer_micro_batch=4, kl_coef=0.0, informative_every=4),
    "ragged": Workload(SMOLLM2, "question", 4, 8, 128, peer_micro_batch=4, extra_stop_ids=tuple(range(40, 49152, 40))),
    "tools": Workload(SMOLLM2, "system", 1, 8, 16, peer_micro_batch=2, steps=2, turns=4),
}


def read_gsm8k(path: str | None) -> list[dict[str, str]]:
    if path:
        return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]
    from datasets import load_dataset

    return list(load_dataset("openai/gsm8k", "main", split="train"))


def build_rows(workload: Workload, gsm8k: list[dict[str, str]], count: int) -> list[dict[str, Any]]:
    examples = []
    if workload.prompt_form == "few_shot":
        for row in gsm8k[1000:1004]:
            examples += [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
    elif workload.prompt_form == "system":
        worked = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in gsm8k[1000:1003])
        examples = [{"role": "system", "content": f"Solve problems as in these examples.\n\n{worked}"}]

    def prompt(question: str) -> Any:
        if workload.prompt_form == "opening":
            return " ".join(question.split()[:6])
        return [*examples, {"role": "user", "content": question}]

    return [
        {"prompt": prompt(row["question"]), "informative": index % workload.informative_every == 0}
        for index, row in enumerate(gsm8k[:count])
    ]


def checksum(completion_ids: list[list[int]], informative: list[bool], **_: Any) -> list[float]:
    """A reward that costs nothing and varies within a group."""
    return [sum(ids) % 97 / 97 if varies else 0.0 for ids, varies in zip(completion_ids, informative, strict=True)]
