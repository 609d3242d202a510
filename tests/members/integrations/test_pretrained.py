"""Posteriors of pretrained models: built again, and in the precision that a user left them in."""

import copy

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn

from members.errors import InputError
from members.networks import Network
from members.nn.precision import match_precision
from members.usercode import Code
from multiswag import SWAG, Mixture, Posterior
from tests.orchestrator.architectures import write_architecture

INPUTS = {"input_ids": torch.randint(4, 20, (6, 5), generator=torch.Generator().manual_seed(0))}


def collected(model, step=0.05, **settings):
    swag = SWAG(model, rank=3, **settings)
    for _ in range(4):
        for weight in (one for one in model.parameters() if one.requires_grad):
            weight.data += step * torch.randn_like(weight)
        swag.collect()
    return swag.posterior()


def classifier(folder, **settings):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, **settings)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_frozen_weights_that_each_build_makes_afresh_stay_in_the_posterior(name, tmp_path):
    """peft's original of the head is never used, and the pooler that BERT's files lack is."""
    write_architecture(tmp_path, name)
    first, second, fresh = (
        peft.get_peft_model(classifier(tmp_path), peft.LoraConfig(task_type="SEQ_CLS", r=2))
        for _ in range(3)
    )
    members = [collected(model, store_frozen=False) for model in (first, second)]
    members.append(Posterior.from_model(first, store_frozen=False))
    for member, home in zip(members, (first, second, first), strict=True):
        assert not any("embed" in name or "base_layer" in name for name in member.mean)
        assert torch.equal(*(Mixture([member]).predict(m, INPUTS, 2).mean for m in (home, fresh)))
    assert Mixture(members).predict(fresh, INPUTS, 2).draws == 5


def test_a_model_in_16_bits_gives_the_uncertainty_of_float32_and_is_left_as_it_was(tmp_path):
    write_architecture(tmp_path, "RobertaModel", dtype=torch.bfloat16)
    narrow = classifier(tmp_path)
    wide, storage = copy.deepcopy(narrow).float(), [w.data_ptr() for w in narrow.parameters()]
    mixture = Mixture([collected(wide, step=1e-3)])
    with torch.inference_mode():
        found, expected = (mixture.predict(one, INPUTS, 4) for one in (narrow, wide))
    assert found.epistemic.equal(expected.epistemic) and found.variance.equal(expected.variance)
    assert [w.data_ptr() for w in narrow.parameters()] == storage
    assert narrow.dtype == torch.bfloat16
    narrow(**INPUTS).logits.sum().backward()


@pytest.mark.parametrize(("trains", "dtype"), [(True, torch.float32), (False, torch.bfloat16)])
def test_a_run_trains_a_16_bit_checkpoint_in_float32(trains, dtype, tmp_path):
    write_architecture(tmp_path, "RobertaModel", dtype=torch.bfloat16)
    (tmp_path / "net.py").write_text(
        "from transformers import AutoModel\n"
        f"def build(): return AutoModel.from_pretrained({str(tmp_path)!r}).requires_grad_({trains})"
    )
    name = f"{tmp_path / 'net.py'}:build"
    assert Network(name, None, 2, code=Code.named(name)).build().dtype == dtype


def test_a_frozen_16_bit_model_predicts_in_float32_even_if_its_caller_casts(tmp_path):
    write_architecture(tmp_path, "RobertaModel", dtype=torch.bfloat16)
    model = classifier(tmp_path).requires_grad_(False)
    expected = copy.deepcopy(model).float()(**INPUTS).logits
    match_precision(model, {})
    assert model(**INPUTS).logits.equal(expected)
    assert model.classifier(torch.ones(1, 1, model.config.hidden_size).bfloat16()).dtype == (
        torch.float32
    )


def test_a_model_that_runs_only_in_16_bits_still_predicts():
    class Casting(nn.Linear):
        def forward(self, x):
            return super().forward(x.bfloat16())

    model = Casting(4, 3).bfloat16()
    assert Mixture([collected(model)]).predict(model, torch.randn(5, 4), 3).epistemic.min() > 0


def test_snapshots_that_16_bits_cannot_tell_apart_are_refused():
    with pytest.raises(InputError, match=r"bfloat16 rounds small steps away.*model\.float\(\)"):
        collected(nn.Linear(32, 32).bfloat16(), step=2e-5)


def test_the_autocast_that_a_trainer_leaves_in_a_model_is_not_used():
    plain, inputs = nn.Linear(4, 3), torch.randn(5, 4)
    mixture = Mixture([collected(plain, step=3e-3)])
    AcceleratorState._reset_state(True)
    try:
        left = Accelerator(cpu=True, mixed_precision="bf16").prepare(copy.deepcopy(plain))
    finally:
        AcceleratorState._reset_state(True)
    assert torch.equal(*(mixture.predict(one, inputs, 4).epistemic for one in (left, plain)))
    assert not left(inputs).equal(plain(inputs))
    # A predictor does this to its own copy of a model that it is given.
    match_precision(own := copy.deepcopy(left).bfloat16(), plain.state_dict())
    own.load_state_dict(plain.state_dict())
    assert own(inputs).equal(plain(inputs))
