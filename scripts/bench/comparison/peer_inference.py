"""A job that trains nothing, on transformers, vLLM, lm-eval or peft."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from scripts.bench.comparison.cases import Job, Result
from scripts.bench.comparison.workloads import count_tokens

Conversation = list[dict[str, str]]
Sampler = Callable[[list[Conversation]], list[str]]

BATCH_SIZE = 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VLLM = {"max_model_len": 2048, "enforce_eager": DEVICE == "cpu"}  # On a CPU, compiling takes longer than any case.


def run(job: Job) -> Result:
    if job.case.command == "export":
        export(job)
        return {"ended": time.time()}
    answers = {"generate": generate, "chat": chat, "eval": evaluate}[job.case.command](job)
    return {"ended": time.time(), "tokens": count_tokens(job.case.workload, job.rows, answers)}


def generate(job: Job) -> list[str]:
    return _sampler(job)([row["prompt"] for row in job.rows for _ in range(job.case.workload.group_size)])


def chat(job: Job) -> list[str]:
    sample = _sampler(job)
    conversation: Conversation = []
    for row in job.rows:
        conversation += row["prompt"]
        conversation.append({"role": "assistant", "content": sample([conversation])[0]})
    return [message["content"] for message in conversation[1::2]]


def evaluate(job: Job) -> list[str]:
    """As lm-eval's own GSM8K task, but on our rows and with no worked examples."""
    import lm_eval
    from datasets import Dataset, DatasetDict

    workload = job.case.workload
    rows = [{"question": row["prompt"][-1]["content"], "answer": row["answer"]} for row in job.rows]
    last_number = {"function": "regex", "regex_pattern": r"-?[0-9][0-9.,]*", "group_select": -1}
    task = {
        "task": "bench",
        "custom_dataset": lambda **_: DatasetDict(test=Dataset.from_list(rows)),
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": [], "do_sample": False, "max_gen_toks": workload.new_tokens},
        "filter_list": [{"name": "number", "filter": [last_number, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    uses_vllm = job.side.needs == "vllm"
    results = lm_eval.simple_evaluate(
        model="vllm" if uses_vllm else "hf",
        model_args={"pretrained": workload.model, "dtype": job.side.dtype} | (VLLM if uses_vllm else {}),
        device=None if uses_vllm else DEVICE,
        tasks=[task],
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
        apply_chat_template=True,
        **job.side.settings,
    )
    return [sample["resps"][0][0] for sample in results["samples"]["bench"]]


def export(job: Job) -> None:
    """The first launch makes an adapter, and the second merges it."""
    import peft

    workload = job.case.workload
    model = _load(job)
    if not Path("adapter").exists():
        lora = peft.LoraConfig(r=workload.lora_rank, target_modules="all-linear")
        peft.get_peft_model(model, lora).save_pretrained("adapter")
        return
    peft.PeftModel.from_pretrained(model, "adapter").merge_and_unload().save_pretrained("merged")
    transformers.AutoTokenizer.from_pretrained(workload.model).save_pretrained("merged")


def _load(job: Job) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(job.case.workload.model, dtype=job.side.dtype).to(DEVICE)


def _sampler(job: Job) -> Sampler:
    return _vllm(job) if job.side.program == "vllm" else _transformers(job)


def _vllm(job: Job) -> Sampler:
    from vllm import LLM, SamplingParams

    workload = job.case.workload
    engine = LLM(workload.model, dtype=job.side.dtype, generation_config="vllm", **VLLM)
    sampling = SamplingParams(
        temperature=0 if workload.is_greedy else 1,
        max_tokens=workload.new_tokens,
        stop_token_ids=list(workload.extra_stop_ids),
    )
    return lambda conversations: [one.outputs[0].text for one in engine.chat(conversations, sampling, use_tqdm=False)]


def _transformers(job: Job) -> Sampler:
    workload, model = job.case.workload, _load(job)
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    stop_ids = [tokenizer.eos_token_id, *workload.extra_stop_ids]
    config = transformers.GenerationConfig(
        max_new_tokens=workload.new_tokens,
        eos_token_id=stop_ids,
        pad_token_id=tokenizer.pad_token_id,
        **({"do_sample": False} if workload.is_greedy else {"do_sample": True, "top_k": 0}),
    )
    # A conversation keeps its cache from turn to turn.
    cache = transformers.DynamicCache(config=model.config) if job.case.command == "chat" else None
    torch.manual_seed(0)

    def in_batches(prompts: list[list[int]]) -> list[list[int]]:
        written = []
        for first in range(0, len(prompts), BATCH_SIZE):
            inputs = tokenizer.pad({"input_ids": prompts[first : first + BATCH_SIZE]}, return_tensors="pt").to(DEVICE)
            ids = model.generate(**inputs, generation_config=config, past_key_values=cache)
            written += ids[:, inputs.input_ids.shape[1] :].tolist()
        return written

    def continuously(prompts: list[list[int]]) -> list[list[int]]:
        batching = transformers.ContinuousBatchingConfig(**job.side.settings)
        return [one.generated_tokens for one in model.generate_batch(prompts, config, batching).values()]

    def sample(conversations: list[Conversation]) -> list[str]:
        prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True).input_ids
        written = continuously(prompts) if job.side.settings else in_batches(prompts)
        return [tokenizer.decode([token for token in ids if token not in stop_ids]) for ids in written]

    return sample
