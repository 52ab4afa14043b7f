import pytest

from rlhf.errors import UserError
from rlhf.models.loading.source import Source
from rlhf.models.loading.tokenizer import load_tokenizer


def test_a_chat_template_in_another_encoding_is_refused_by_name(tiny_llama, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages }}", encoding="utf-16")
    with pytest.raises(UserError, match=r"model\.chat_template.*UTF-8"):
        load_tokenizer(Source("model.name", tiny_llama), str(template))
