"""Small runs with vLLM as the sampler."""

from tests.support.launch import overrides
from tests.support.small_runs import PROMPTS, settings, untimed
from tests.support.supervised import write_rows

SMALL = {"rollout__engine": "vllm", "rollout__prompts_per_step": 2, "rollout__max_new_tokens": 4}


def arguments(model, folder, **changes):
    data = write_rows(folder.parent / "prompts.jsonl", PROMPTS)
    reward = {"reward__mine__path": "tests.support.small_runs:checksum"}
    return overrides(settings(model, folder, data__train=data, **reward | SMALL | changes))


def gaps(folder):
    return [row["policy/logprob_gap"] for row in untimed(folder) if "policy/logprob_gap" in row]
