import json
import shutil
from contextlib import nullcontext

import pytest
import torch
import transformers

from rlhf.cli.main import main
from rlhf.commands import generate as command
from rlhf.config.schema.data import DemonstrationsConfig
from rlhf.data.sft import SFTData
from rlhf.runs.generation import GenerationFile
from rlhf.runs.records import read_records
from tests.rollout.episodes.playing import WORLDS, ScriptedSampler, call
from tests.support.launch import overrides, run_commands
from tests.support.small_runs import STOP_IDS
from tests.support.supervised import read_rows, write_rows
from tests.support.tiny import save_tiny, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("no_report")
ROWS = [{"question": text, "id": number} for number, text in enumerate(["a", "why?", "same", "same", "the last"])]
REWARD = {"reward__mine__path": "tests.support.small_runs:checksum", "reward__mine__in_process": True}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("chat"), chat=True, max_position_embeddings=1536)


def arguments(model, output, rows=ROWS, **changes):
    """Double underscores stand for dots."""
    values = {
        "data.train": write_rows(output.parent / "prompts.jsonl", rows) if rows else None,
        "generate.output": str(output),
        "generate.samples": 3,
        "rollout.max_new_tokens": 6,
        "rollout.stop_ids": STOP_IDS,
    } | {key.replace("__", "."): value for key, value in changes.items()}
    return ["generate", str(model), *overrides(values)]


def generate(model, output, rows=ROWS, **changes):
    assert main(arguments(model, output, rows, **changes)) == 0
    return read_rows(output)


def learned(file, chat):
    """What `sft` makes of each line: the text that the model sees, and the text that it is taught."""
    tokenizer = tiny_tokenizer(chat)
    config = DemonstrationsConfig(train=str(file))
    data = SFTData(config, tokenizer, max_tokens=1536, seed=0, template_kwargs={})
    return [(tokenizer.decode(one.ids[: one.prompt_length]), tokenizer.decode(one.targets)) for (one,) in data.train]


@pytest.fixture(scope="module")
def whole(tiny_llama, tmp_path_factory):
    output = tmp_path_factory.mktemp("whole") / "all.jsonl"
    generate(tiny_llama, output, **REWARD)
    return output


@pytest.fixture
def says(monkeypatch):
    return lambda *script: monkeypatch.setattr("rlhf.rollout.worker.build_sampler", lambda *_: ScriptedSampler(script))


def test_greedy_answers_need_no_reward_and_are_those_of_transformers(tiny_llama, tmp_path, caplog):
    changes = {"generate__samples": None, "rollout__temperature": 0, "rollout__stop_ids": []}
    lines = generate(tiny_llama, tmp_path / "out.jsonl", **changes)
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama), tiny_tokenizer()
    for number, (line, row) in enumerate(zip(lines, ROWS, strict=True)):
        ids = torch.tensor([tokenizer.encode(row["question"])])
        text = tokenizer.decode(model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :])
        own = {"prompt": row["question"], "completion": text, "finish_reason": "length", "sample": 0, "group": number}
        assert line == row | own
    assert "5 of the 5 kept completions were cut" in caplog.text


def test_best_and_pairs_choose_from_the_same_completions_and_train_as_they_are(tiny_llama, whole, tmp_path):
    every = read_rows(whole)
    groups = [every[first : first + 3] for first in range(0, 15, 3)]
    assert groups[2][0]["completion"] != groups[3][0]["completion"]  # Their prompts are the same.
    best = [max(group, key=lambda line: line["score"]) for group in groups]
    worst = [min(group, key=lambda line: line["score"]) for group in groups]
    middle = sorted(line["score"] for line in best)[2]

    kept = generate(tiny_llama, tmp_path / "best.jsonl", generate__keep="best", generate__min_score=middle, **REWARD)
    assert kept == [line for line in best if line["score"] >= middle] != best
    pairs = generate(tiny_llama, tmp_path / "pairs.jsonl", generate__keep="pairs", **REWARD)
    expected = [(a["id"], a["completion"], b["completion"]) for a, b in zip(best, worst, strict=True) if a != b]
    assert [(pair["id"], pair["chosen"], pair["rejected"]) for pair in pairs] == expected != []

    for kind in ("sft", "rm", "dpo"):
        file = tmp_path / ("best.jsonl" if kind == "sft" else "pairs.jsonl")
        settings = [f"model.name={tiny_llama}", f"run.dir={tmp_path / kind}", "log.wandb.mode=disabled"]
        assert main([kind, f"data.train={file}", *settings]) == 0


def test_sft_sees_what_the_model_saw_whatever_the_columns_are_called(chat_model, tmp_path, says):
    says("Yes.")
    row = {"prompt": "Is it?", "system": "Be brief.", "history": [["Hi", "Ho"]], "completion": "old", "label": False}
    row |= {"weight": 0, "reasoning": "hm", "messages": [{"role": "assistant", "content": "old"}], "answer": "no"}
    changes = {"data__prompt_template": "Q: {prompt}", "generate__samples": 1, "rollout__stop_ids": []}
    (line,) = generate(chat_model, tmp_path / "out.jsonl", [row], **changes)
    seen = "<|bos|><|system|>Be brief.<|end|><|user|>Hi<|end|><|assistant|>Ho<|end|><|user|>Q: Is it?<|end|>"
    assert learned(tmp_path / "out.jsonl", chat=True) == [(seen + "<|assistant|>", "Yes.<|end|>")]
    assert all(line[column if column == "answer" else f"source_{column}"] == row[column] for column in row)


def test_an_episode_is_kept_with_its_tools_and_only_its_own_turns_are_learned(chat_model, tmp_path, says):
    says("unused", call("add", a=1, b=2), "Three.")
    example = [{"role": "user", "content": "0+0"}, {"role": "assistant", "content": "Zero."}]
    rows = [{"prompt": [*example, {"role": "user", "content": "1+2"}]}]
    changes = {"generate__samples": 1, "rollout__stop_ids": [], "rollout__max_new_tokens": 99}
    (line,) = generate(chat_model, tmp_path / "out.jsonl", rows, env__tools=f"{WORLDS}:add", **changes)
    assert [message["content"] for message in line["messages"][-2:]] == ["3", "Three."]
    ((prompt, taught),) = learned(tmp_path / "out.jsonl", chat=True)
    assert "Adds." in prompt and "Zero." in prompt
    assert taught == call("add", a=1, b=2) + "<|end|>Three.<|end|>"


@pytest.mark.slow
def test_a_game_needs_no_data_and_its_pairs_train_a_reward_model(chat_model, tmp_path):
    game = {"env__path": f"{WORLDS}:ShakyWalk", "env__max_turns": 3, "generate__max_prompts": 6}
    pairs = generate(chat_model, tmp_path / "pairs.jsonl", None, generate__keep="pairs", **game)
    assert 0 < len(pairs) < 6  # The game fails to start on some seeds.
    for pair in pairs:
        assert pair["prompt"][0]["content"].startswith("Start at") and pair["chosen_score"] > pair["rejected_score"]
        assert pair["chosen"][-1]["role"] == pair["rejected"][-1]["role"] == "assistant"
    settings = [f"model.name={chat_model}", f"run.dir={tmp_path / 'rm'}", "log.wandb.mode=disabled"]
    assert main(["rm", f"data.train={tmp_path / 'pairs.jsonl'}", *settings]) == 0


def test_a_stopped_or_torn_file_ends_as_an_unbroken_one(tiny_llama, whole, tmp_path, monkeypatch):
    output, add = tmp_path / "out.jsonl", GenerationFile.add
    monkeypatch.setitem(command.COMPLETIONS_AT_ONCE, "other", 6)
    ends = []

    def add_and_stop_once(file, lines, prompts_done):
        add(file, lines, prompts_done)
        ends.append(prompts_done)
        if len(ends) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(GenerationFile, "add", add_and_stop_once)
    assert main(arguments(tiny_llama, output, generate__max_prompts=3, **REWARD)) == 130
    generate(tiny_llama, output, **REWARD)
    generate(tiny_llama, output, **REWARD)
    assert ends == [2, 4, 5] and output.read_bytes() == whole.read_bytes()

    lines = whole.read_bytes().split(b"\n")
    output.write_bytes(b"\n".join(lines[:8])[:-5])  # Inside the third prompt's second line.
    generate(tiny_llama, output, **REWARD)
    assert output.read_bytes() == whole.read_bytes()


class SlowOnTheFirst(ScriptedSampler):
    """Ends one request in a step, and the very first only when no other is open."""

    def __init__(self):
        super().__init__(["Yes."])
        self.first = None
        self.loads, self.open_at_steps, self.submitted_before_first_end = 0, [], 0

    def load_weights(self):
        self.loads += 1

    def submit(self, request):
        super().submit(request)
        self.first = self.first or request
        self.submitted_before_first_end += self.first in self.waiting

    def step(self):
        self.open_at_steps.append(len(self.waiting))
        self.waiting.sort(key=lambda request: request is self.first)
        return super().step()


@pytest.mark.parametrize(("most_batches", "fewest_open", "held"), [(10, 3, 20), (4, 1, 8)])
def test_later_prompts_fill_the_rows_behind_a_long_answer_as_far_as_memory_allows(
    most_batches, fewest_open, held, chat_model, tmp_path, monkeypatch
):
    sampler = SlowOnTheFirst()
    monkeypatch.setattr("rlhf.rollout.worker.build_sampler", lambda *_: sampler)
    monkeypatch.setattr("rlhf.rollout.worker.most_rows", lambda _: 2)
    monkeypatch.setattr("rlhf.rollout.worker.MOST_OPEN_BATCHES", most_batches)
    monkeypatch.setitem(command.COMPLETIONS_AT_ONCE, "other", 2)
    lines = generate(chat_model, tmp_path / "out.jsonl", ROWS * 4, generate__samples=1)
    assert [line["group"] for line in lines] == list(range(20))
    assert (sampler.loads, sampler.submitted_before_first_end) == (1, held)
    assert min(sampler.open_at_steps[:-2]) == fewest_open and max(sampler.open_at_steps) == 4


def test_progress_counts_every_answer_and_token(tiny_llama, tmp_path, monkeypatch):
    tallies = []
    monkeypatch.setattr("rlhf.rollout.worker.counting", lambda tally: nullcontext(tallies.append(tally)))
    generate(tiny_llama, tmp_path / "out.jsonl", rollout__temperature=0, rollout__stop_ids=[], generate__samples=1)
    assert [(tally.total, *tally.read()) for tally in tallies] == [(5, 5, 5 * 6)]


def edited_copy(whole, tmp_path, edit):
    """Of the first seven lines, and the keys with which the command goes on with it."""
    shutil.copy(whole.with_name(".all.jsonl.json"), tmp_path)
    output = tmp_path / "all.jsonl"
    output.write_bytes(edit(read_rows(whole)[:7]))
    return output, {"data__train": str(whole.with_name("prompts.jsonl")), **REWARD}


def saved(lines, newline="\n", encoding="utf-8", **options):
    return newline.join(json.dumps(line, **options) for line in lines).encode(encoding)


def test_a_file_goes_on_after_an_editor_has_saved_it(tiny_llama, whole, tmp_path):
    output, changes = edited_copy(whole, tmp_path, lambda lines: saved(lines[1:], "\r\n\r\n", "utf-8-sig"))
    assert main(arguments(tiny_llama, output, **changes)) == 0
    assert read_records(output) == read_rows(whole)[1:]


@pytest.mark.parametrize(
    "edit",
    [
        lambda lines: saved(lines, indent=1),
        lambda lines: saved(lines, newline="\r"),
        lambda lines: saved(lines, encoding="utf-16"),
        lambda lines: saved({"prompt": line["prompt"], "completion": line["completion"]} for line in lines),
        lambda lines: saved(line | {"sample": str(line["sample"])} for line in lines),
        lambda lines: json.dumps(lines).encode(),
    ],
)
def test_a_file_whose_lines_no_longer_tell_their_place_is_left_as_it_is(edit, tiny_llama, whole, tmp_path, caplog):
    output, changes = edited_copy(whole, tmp_path, edit)
    before = output.read_bytes()
    assert main(arguments(tiny_llama, output, **changes)) == 2
    assert f"line 1 of {output}" in caplog.text and output.read_bytes() == before


def test_a_rows_own_score_does_not_pass_for_the_completions(tiny_llama, tmp_path):
    (line,) = generate(tiny_llama, tmp_path / "out.jsonl", [{"prompt": "a", "score": 0.5}], generate__samples=1)
    assert line["source_score"] == 0.5 and "score" not in line


def test_a_file_of_anything_else_is_left_as_it_is(tmp_path, caplog):
    model, output = save_tiny(tmp_path / "model"), tmp_path / "out.jsonl"
    generate(model, output, generate__max_prompts=1)
    before = {file: file.read_bytes() for file in (output, tmp_path / "prompts.jsonl")}

    def refusal(output, rows=ROWS, **changes):
        caplog.clear()
        assert main(arguments(model, output, rows, **changes)) == 2
        return caplog.text

    assert "seed: 0 in the file, 1 now" in refusal(output, seed=1)
    assert "data.train: its content has changed" in refusal(output, ROWS[1:])
    assert "has no note of it" in refusal(tmp_path / "prompts.jsonl")
    save_tiny(model, seed=1)
    assert "model.name: its content has changed" in refusal(output)
    assert {file: file.read_bytes() for file in before} == before

    new = tmp_path / "new.jsonl"
    assert "generate.keep=best needs a reward" in refusal(new, generate__keep="best")
    assert "must name a .jsonl file" in refusal(tmp_path / "new.csv")
    assert "takes two completions" in refusal(new, generate__keep="pairs", generate__samples=1, **REWARD)
    assert "no column 'nope'" in refusal(new, data__prompt_column="nope")
    assert not new.exists()


def test_an_experiments_file_serves_and_its_held_out_rows_stay_out(tiny_llama, tmp_path, caplog):
    (tmp_path / "experiment.yaml").write_text("algo: ppo\ntrain: {steps: 3}\ndata: {holdout: 1}\n")
    output = tmp_path / "out.jsonl"
    given = arguments(tiny_llama, output, ROWS[:3])
    assert main([*given, "rollout.group_size=2"]) == 2
    assert main([*given, "--config", str(tmp_path / "experiment.yaml")]) == 0
    assert len(read_rows(output)) == 2 * 3
    assert "rollout.group_size" in caplog.text and "train.steps" not in caplog.text


@pytest.mark.slow
def test_two_processes_write_the_same_lines(tiny_llama, whole, tmp_path):
    output = tmp_path / "out.jsonl"
    run_commands(2, [arguments(tiny_llama, output, generate__max_prompts=most, **REWARD) for most in (1, None)])
    assert output.read_bytes() == whole.read_bytes()


@pytest.mark.slow
def test_two_processes_keep_the_order_over_several_batches(tiny_llama, tmp_path):
    many = {"generate__samples": 200, "generate__keep": "best", **REWARD}
    run_commands(2, [arguments(tiny_llama, tmp_path / "two.jsonl", ROWS * 2 + ROWS[:3], **many)])
    assert read_rows(tmp_path / "two.jsonl") == generate(
        tiny_llama, tmp_path / "one.jsonl", ROWS * 2 + ROWS[:3], **many
    )
