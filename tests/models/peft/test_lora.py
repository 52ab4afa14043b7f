import torch

from rlhf.config.schema.model import LoraConfig
from rlhf.models.peft.lora import add_lora
from tests.support.tiny import tiny_model


def test_a_router_that_only_inherits_from_linear_gets_no_adapter():
    model, ids = tiny_model("phimoe", num_local_experts=4, num_experts_per_tok=2).eval(), torch.tensor([[5, 6, 7]])
    expected = model(ids).logits
    add_lora(model, LoraConfig(rank=2), seed=0)
    torch.testing.assert_close(model(ids).logits, expected)
    adapted = {name.split(".")[-4] for name, weight in model.named_parameters() if weight.requires_grad}
    assert adapted == {"q_proj", "k_proj", "v_proj", "o_proj"}
