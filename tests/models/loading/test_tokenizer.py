import pytest

from rlhf.cli.main import main
from rlhf.errors import UserError
from rlhf.models.loading.source import Source
from rlhf.models.loading.tokenizer import load_tokenizer
from rlhf.models.value_model import choose_pad_id
from tests.support.small_runs import train
from tests.support.supervised import command
from tests.support.tiny import BOS, END, VOCAB_SIZE, save_tiny, tiny_model, tiny_tokenizer


def test_a_chat_template_in_another_encoding_is_refused_by_name(tiny_llama, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages }}", encoding="utf-16")
    with pytest.raises(UserError, match=r"model\.chat_template.*UTF-8"):
        load_tokenizer(Source("model.name", tiny_llama), str(template))


pytestmark = pytest.mark.usefixtures("no_report")
CAUSE = "'<new>', whose id is 261, but it has only 261 embeddings"


def save_with_new_token(folder, **settings):
    save_tiny(folder, **settings)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return save_with_new_token(tmp_path_factory.mktemp("short"))


def test_a_token_without_an_embedding_is_refused_only_if_it_is_used(short, tmp_path):
    with pytest.raises(UserError, match=f"model.name: .*{CAUSE}.*resize_token_embeddings"):
        train(short, tmp_path / "used", data=[*"abcdefghijklm", "a <new> one"], train__steps=1)
    train(short, tmp_path / "unused", train__steps=1)
    assert (tmp_path / "unused/model").exists()


@pytest.mark.parametrize(
    ("kind", "row"),
    [("sft", {"prompt": "a", "completion": "b<new>"}), ("rm", {"prompt": "a", "chosen": "b", "rejected": "<new>"})],
)
def test_the_supervised_stages_refuse_it_too(kind, row, short, tmp_path, caplog):
    assert main(command(kind, short, tmp_path / "run", [row])) == 2
    assert CAUSE in caplog.text


def test_a_reward_model_does_not_pad_with_a_token_that_it_lacks():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    assert choose_pad_id(tiny_model(), tokenizer, last_id=END) == BOS


def test_a_critic_needs_an_embedding_for_every_token_of_the_policys(short, tmp_path):
    policy = save_with_new_token(tmp_path / "policy", vocab_size=VOCAB_SIZE + 1)
    with pytest.raises(UserError, match=f"critic.name: .*{CAUSE}"):
        train(policy, tmp_path / "run", algo="ppo", critic__name=short)
