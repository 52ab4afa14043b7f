import pytest
import torch
import transformers

from rlhf.config.schema.data import DataConfig
from rlhf.config.schema.rewards import ModelSource
from rlhf.config.schema.train import ComputeConfig
from rlhf.data.prompts import load_prompts
from rlhf.errors import UserError
from rlhf.runtime.runtime import Runtime
from tests.rewards.helpers import answered, completion, rewards, score
from tests.support.supervised import PAIRS, held_out_scores, run
from tests.support.tiny import CHAT_TEMPLATE, END, save_tiny, tiny_tokenizer

CLASSIFIER = transformers.AutoModelForSequenceClassification
PROMPT = "a prompt long enough to be shared"
TEXTS = ["yes", "a much longer answer", "", "yes<|end|>"]


def groups_for(rows, answers, policy_chat=False, **data):
    """As the policy's side makes them."""
    settings = {"max_tokens": 200, "seed": 0, "template_kwargs": {}, "rows": rows}
    prompts = load_prompts(DataConfig(**data), tiny_tokenizer(policy_chat), **settings).train
    return [answered(draw, prompt, [completion(text) for text in answers[draw]]) for draw, prompt in enumerate(prompts)]


def scored(folder, groups, **settings):
    with rewards({"model": ModelSource(name=str(folder), **settings)}, runtime=Runtime(ComputeConfig())) as built:
        return score(built, *groups)


def scores(folder, groups, **settings):
    return [one.total for one in scored(folder, groups, **settings)]


@torch.no_grad()
def logits_alone(folder, texts):
    model, tokenizer = CLASSIFIER.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    return torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts])


@pytest.mark.parametrize(("model_type", "pad"), [("llama", None), ("gpt2", None), ("llama", END)])
def test_a_batch_scores_as_each_row_does_alone(model_type, pad, tmp_path):
    folder = save_tiny(tmp_path, model_type, auto_class=CLASSIFIER, num_labels=1, pad_token_id=pad)
    expected = logits_alone(folder, [prompt + text for prompt in (PROMPT, "b") for text in TEXTS])
    assert scores(folder, groups_for([PROMPT, "b"], [TEXTS] * 2)) == pytest.approx(expected[:, 0].tolist(), abs=1e-4)


def test_a_model_with_another_tokenizer_gets_text_through_its_own_template(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "user", "assistant", "a", "prompt", "yes", "answer"]
    template = "[CLS]{% for m in messages %}{{ m.role }} {{ m.content }}[SEP]{% endfor %}"
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, chat_template=template).save_pretrained(tmp_path)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = CLASSIFIER.from_config(transformers.BertConfig(vocab_size=11, initializer_range=0.5, num_labels=1, **shape))
    model.eval().save_pretrained(tmp_path)
    rows = [[2, 5, 7, 8, 3, 6, 9, 3], [2, 5, 7, 8, 3, 6, 7, 1, 10, 3]]
    expected = [model(torch.tensor([ids])).logits.item() for ids in rows]
    found = scores(tmp_path, groups_for(["A prompt"], [["yes", "a long answer"]], policy_chat=True))
    assert found == pytest.approx(expected, abs=1e-5)


def test_a_classifier_gives_its_positive_labels_probability_and_a_long_text_loses_its_start(tmp_path):
    folder = save_tiny(tmp_path, auto_class=CLASSIFIER, id2label={0: "POSITIVE", 1: "NEGATIVE"})
    groups, logits = groups_for([PROMPT], [[" yes"]]), logits_alone(folder, [PROMPT + " yes", " yes", "shared yes"])
    assert scores(folder, groups) == pytest.approx([logits[0].softmax(0)[0].item()], abs=1e-5)
    alone = scores(folder, groups, label="negative", output="logit", include_prompt=False)
    assert alone == pytest.approx([logits[1, 1].item()], abs=1e-4)
    [cut] = scored(folder, groups, output="logit", max_tokens=10)
    assert (cut.total, cut.extras["reward/model/truncated"]) == (pytest.approx(logits[2, 0].item(), abs=1e-4), 1)
    with pytest.raises(UserError, match=r"reward\.model\.label.*POSITIVE, NEGATIVE"):
        scores(folder, groups, label="kind")


def test_a_model_with_no_trained_head_is_refused(tiny_llama):
    with pytest.raises(UserError, match="no trained score"):
        scores(tiny_llama, [])


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("chat", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_model_from_rm_sees_text_as_in_its_training_whatever_the_policys_form(chat, tmp_path):
    rows = [
        {"question": pair["prompt"], "topic": "T"} | {side: pair[side] for side in list(pair)[1:]} for pair in PAIRS
    ]
    template = tmp_path / "template.jinja"
    template.write_text("{{ mood }}" + CHAT_TEMPLATE)
    own = {
        "data__chat": chat,
        "data__prompt_template": "On {topic} - {question}",
        "data__system_prompt": "S",
        "data__separator": "//",
        "data__max_tokens": 45,
        "model__chat_template": str(template),
        "model__chat_template_kwargs__mood": "calm",
    }
    folder = run("rm", save_tiny(tmp_path / "base"), tmp_path / "run", rows, **own)
    answers = [[row["chosen"], row["rejected"]] for row in rows]
    as_messages = [{"prompt": [{"role": "user", "content": row["question"]}], "topic": "T"} for row in rows]
    for groups in (
        groups_for(rows, answers, not chat, prompt_template="Say {prompt}", system_prompt="Other"),
        groups_for(as_messages, answers, policy_chat=True),
    ):
        assert scores(folder / "model", groups) == pytest.approx(held_out_scores(folder).tolist(), abs=1e-4)
