from rlhf.config.schema.rewards import FunctionSource, ScoreConfig
from rlhf.rewards.manager import RewardManager
from rlhf.types import Completion, Episode, Group, Prompt

STOP = 0


def completion(text, finish_reason="stop"):
    """One token for each byte, and a stop token unless it was cut."""
    ids = [*text.encode(errors="replace"), *([STOP] if finish_reason == "stop" else [])]
    return Completion(ids, [0.0] * len(ids), 0.0, finish_reason, text)


def group(draw, texts, raw="Q", opening="", **columns):
    prompt = Prompt(raw, raw, "<user>Q<assistant>" + opening, [1], columns, opening)
    return answered(draw, prompt, [completion(text) if isinstance(text, str) else text for text in texts])


def answered(draw, prompt, completions):
    return Group(draw, prompt, [Episode.of(prompt, one) for one in completions])


def rewards(sources, functions=None, columns=(), tokenizer=None, max_new_tokens=20, runtime=None, **score):
    return RewardManager(
        sources,
        ScoreConfig(**score),
        max_new_tokens=max_new_tokens,
        total_steps=50,
        columns=list(columns),
        tokenizer=tokenizer,
        runtime=runtime,
        functions=functions,
    )


def score(built, *groups, step=1):
    """The scores of all the groups in one list, in draw order."""
    scoring = built.begin(step)
    for one in groups:
        scoring.add(one)
    scoring.close()
    return [one for scores in scoring.result().values() for one in scores]


def totals(built, *groups, step=1):
    return [one.total for one in score(built, *groups, step=step)]


def in_process(function, *groups, step=1, tokenizer=None, **settings):
    source = FunctionSource(in_process=True, **settings)
    columns = groups[0].prompt.columns
    with rewards({"f": source}, {"f": function}, columns, tokenizer) as built:
        return score(built, *groups, step=step)


def says(text, finish_reason="stop"):
    """A judge's reply."""
    return {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}]}


def in_turn(*replies):
    remaining = iter(replies)
    return lambda body: next(remaining)
