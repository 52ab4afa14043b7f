"""A job on this trainer. The same code drives another checkout, so it keeps to what was released where it can."""

import io
import json
import pkgutil
import tempfile
import time
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import rlhf
from scripts.bench.comparison import tools
from scripts.bench.comparison.cases import TRAINING, Job, Result
from scripts.bench.comparison.one import timed
from scripts.bench.comparison.workloads import LEARNING_RATE, checksum, count_tokens, read_rows

Keys = dict[str, Any]
PHASES = {"time/rollout": "sampling", "time/forward": "reference", "time/update": "update"}


def run(job: Job) -> Result:
    if not job.side.from_python:
        rlhf.tune_process()  # As the command does, but before a patch imports torch.
    commands = {"train": train, "eval": evaluate, "generate": generate, "chat": chat, "export": export}
    commands |= {"sft": supervised, "rm": supervised, "dpo": supervised, "help": usage, "refuse": refuse, "demo": demo}
    with ExitStack() as patches:
        if job.case.workload.ignores_stops:
            patches.enter_context(patch("rlhf.sampling.stopping.StopRule.reason", _ends_only_at_the_limit))
        return commands[job.case.command](job, Path(tempfile.mkdtemp(dir=".")).resolve(), patches)


def train(job: Job, folder: Path, patches: ExitStack) -> Result:
    workload = job.case.workload
    keys = _train_keys(job, folder) | (_with_tools(workload.turns, patches) if workload.turns > 1 else {})
    _start(job, "train", keys)
    last = read_rows(folder / "metrics.jsonl")[-1]
    completions = read_rows(max((folder / "rollouts").iterdir()))
    return {
        "seconds": last["time/step"],
        "began": _first_step_began(folder),
        "tokens": [sum(len(one[ids]) for one in completions) for ids in ("prompt_ids", "completion_ids")],
        "note": ", ".join(f"{name} {last[metric]:.1f}" for metric, name in PHASES.items() if metric in last),
    }


def supervised(job: Job, folder: Path, patches: ExitStack) -> Result:
    """DPO's reference runs before the first step, so its time is spread over the steps."""
    reference: list[float] = []
    if job.case.command == "dpo":
        _time_the_reference(reference, patches)
    _start(job, job.case.command, _training_keys(job, folder) | {"train.batch_size": job.case.workload.prompts})
    steps = read_rows(folder / "metrics.jsonl")
    return {
        "seconds": fmean(step["time/step"] for step in steps) + sum(reference) / len(steps),
        "began": _first_step_began(folder) - sum(reference),
        "tokens": [round(fmean(step["speed/trained_tokens_per_second"] * step["time/update"] for step in steps))],
        "note": f"last loss {steps[-1]['train/loss']:.3f}",
    }


def evaluate(job: Job, folder: Path, _: ExitStack) -> Result:
    _start(job, "eval", _sampling_keys(job) | {"reward": "math", "run.dir": str(folder)})
    return _answered(job, [line["completion"] for line in read_rows(folder / "completions.jsonl")])


def generate(job: Job, folder: Path, _: ExitStack) -> Result:
    output = folder / "answers.jsonl"
    keys = {"generate.output": str(output), "generate.samples": job.case.workload.group_size}
    _start(job, "generate", _sampling_keys(job) | keys)
    return _answered(job, [line["completion"] for line in read_rows(output)])


def chat(job: Job, _: Path, patches: ExitStack) -> Result:
    lines = "\n".join(row["prompt"][-1]["content"] for row in job.rows)
    patches.enter_context(patch("sys.stdin", io.TextIOWrapper(io.BytesIO(lines.encode()))))
    with redirect_stdout(io.StringIO()) as replies:
        _command("chat", *_overrides(_sampling_keys(job)))
    return _answered(job, [replies.getvalue()])


def export(job: Job, folder: Path, _: ExitStack) -> Result:
    """The first launch trains an adapter, and the second merges it."""
    trained = Path("trained").resolve()
    if trained.exists():
        _command("export", str(trained), str(folder))
    else:
        _start(job, "sft", _training_keys(job, trained) | {"train.steps": 1, "checkpoint.every": 1})
    return {"ended": time.time()}


def usage(job: Job, folder: Path, _: ExitStack) -> Result:
    _command("--help")
    return {"ended": time.time()}


def refuse(job: Job, folder: Path, _: ExitStack) -> Result:
    try:
        _start(job, "train", _train_keys(job, folder), status=2)
    except rlhf.UserError:
        return {"ended": time.time()}
    assert not job.side.from_python, "The mistake was not refused."
    return {"ended": time.time()}


def demo(job: Job, folder: Path, _: ExitStack) -> Result:
    """Up to the moment when its first step begins. The time limit ends it after that step."""
    keys = {"run.dir": str(folder), "train.max_time": 0.01, "log.wandb.mode": "disabled"}
    _command("train", *_overrides(keys | job.case.keys), status=75)
    return {"ended": _first_step_began(folder)}


def _model_keys(job: Job) -> Keys:
    return {"model.name": job.case.workload.model, "train.precision": job.side.precision}


def _sampling_keys(job: Job) -> Keys:
    workload = job.case.workload
    return _model_keys(job) | {
        "rollout.max_new_tokens": workload.new_tokens,
        "rollout.stop_ids": list(workload.extra_stop_ids),
        "rollout.temperature": 0 if workload.is_greedy else 1,
    }


def _training_keys(job: Job, folder: Path) -> Keys:
    return _model_keys(job) | {
        "model.lora.rank": job.case.workload.lora_rank,
        "data.shuffle": False,
        "train.steps": job.case.workload.steps,
        "train.lr": LEARNING_RATE,
        "checkpoint.every": 0,
        "log.wandb.mode": "disabled",
        "run.dir": str(folder),
    }


def _train_keys(job: Job, folder: Path) -> Keys:
    workload = job.case.workload
    own = {
        "algo.kl.coef": workload.kl_coef,
        "rollout.prompts_per_step": workload.prompts,
        "rollout.group_size": workload.group_size,
        "data.chat": workload.prompt_form != "opening",
        "log.tokens": True,
    }
    return _sampling_keys(job) | _training_keys(job, folder) | own


def _start(job: Job, command: str, keys: Keys, status: int = 0) -> None:
    """Gives the command its rows and reward: as objects from Python, and by their paths on the command line."""
    keys = keys | job.case.keys
    if job.side.from_python:
        function = getattr(rlhf, command if command in TRAINING else "evaluate")
        function(_overrides(keys), data=job.rows, **({"rewards": checksum} if command == "train" else {}))
        return
    data = Path("rows.jsonl").resolve()
    data.write_text("".join(json.dumps(row) + "\n" for row in job.rows))
    keys["data.train"] = str(data)
    if command == "train":
        keys["reward.checksum.path"] = f"{checksum.__module__}:checksum"
    _command(command, *_overrides(keys), status=status)


def _overrides(keys: Keys) -> list[str]:
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in keys.items()]


def _command(*arguments: str, status: int = 0) -> None:
    from rlhf.cli.main import main

    if (found := main(arguments)) != status:
        raise RuntimeError(f"rlhf {arguments[0]} exited with {found}.")


def _answered(job: Job, answers: list[str]) -> Result:
    return {"ended": time.time(), "tokens": count_tokens(job.case.workload, job.rows, answers)}


def _first_step_began(folder: Path) -> float:
    """The file gets a line as each step ends."""
    file = folder / "metrics.jsonl"
    return file.stat().st_mtime - sum(step["time/step"] for step in read_rows(file))


def _ends_only_at_the_limit(rule: Any, ids: list[int]) -> str | None:
    return "length" if len(ids) >= rule.max_new_tokens else None


def _with_tools(turns: int, patches: ExitStack) -> Keys:
    """Scripts the calls, and returns the further keys."""
    script = tools.Script(turns)
    renderer = _inner("rlhf.chat.renderer:Renderer", released="rlhf.rollout.chat_format:ChatFormat")
    parsed_turn = pkgutil.resolve_name(f"{renderer.__module__}:ParsedTurn")

    def parse(chat: Any, prompt_ids: list[int], turn_ids: list[int], *_: Any) -> Any:
        text = chat._decode(turn_ids)
        message = script.reply(chat._decode(prompt_ids), text)
        return parsed_turn(message, text, message.get("tool_calls", []), [])

    patches.enter_context(patch.object(renderer, "parse", parse))
    return {
        "model.chat_template": str(tools.chat_template_file()),
        "env.tools": [f"{tools.__name__}:look_up"],
        "env.max_turns": turns,
        "env.max_tokens": tools.MAX_TOKENS,
    }


def _time_the_reference(seconds: list[float], patches: ExitStack) -> None:
    owner = _inner("rlhf.training.dpo.logprobs:ReferenceLogprobs", released="rlhf.training.reference:ReferenceLogprobs")
    patches.enter_context(patch.object(owner, "read", timed(owner.read, seconds)))


def _inner(name: str, released: str) -> Any:
    """A class that is no public name, and that release 0.2.0 keeps elsewhere."""
    with suppress(ImportError):
        return pkgutil.resolve_name(name)
    return pkgutil.resolve_name(released)
