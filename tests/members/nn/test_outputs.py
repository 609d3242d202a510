import pytest
import torch
from torch import nn

from members.errors import InputError
from members.nn.outputs import check_if_flat, check_logits

INPUTS = torch.linspace(-2, 2, 24).view(6, 4)


class Ending(nn.Linear):
    def __init__(self, ending, bias=None):
        super().__init__(4, 3)
        self.ending = ending
        if bias is not None:
            nn.init.zeros_(self.weight)
            nn.init.constant_(self.bias, bias)

    def forward(self, x):
        return self.ending(super().forward(x))


@pytest.mark.parametrize("bias", [None, 0.0])
@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (nn.Softmax(-1), "ends in a softmax"),
        (nn.Softmax(0), "ends in a softmax"),
        (nn.Sigmoid(), "ends in a sigmoid"),
        (lambda x: x.sigmoid_(), "ends in a sigmoid"),
        (lambda x: torch.softmax(x.T, 0).permute(1, 0).contiguous(), "ends in a softmax"),
        (lambda x: torch.stack([x.softmax(1), (2 * x).softmax(1)]).mean(0), "ends in a softmax"),
        (lambda x: x.exp() / x.exp().sum(-1, keepdim=True), "sum to 1"),
        (lambda x: x.log_softmax(-1).exp(), "sum to 1"),
    ],
)
def test_probabilities_are_refused(ending, cause, bias):
    with pytest.raises(InputError, match=cause):
        check_logits(Ending(ending, bias), INPUTS)


@pytest.mark.parametrize("bias", [None, 0.0, 1 / 3, 0.5])
@pytest.mark.parametrize(
    "ending",
    [
        nn.Identity(),
        nn.LogSoftmax(-1),
        nn.SiLU(),
        lambda x: x.softmax(-1).log(),
        lambda x: x.sigmoid().mul_(x),
    ],
)
def test_logits_pass_even_if_they_look_like_probabilities_and_nothing_changes(ending, bias):
    model = Ending(ending, bias)
    before, generator = model(INPUTS), torch.get_rng_state()
    check_logits(model, INPUTS)
    assert model(INPUTS).equal(before)
    assert model.training
    assert torch.get_rng_state().equal(generator)


def test_only_a_flat_prediction_costs_a_forward_pass():
    model = Ending(nn.Softmax(-1))
    check_if_flat(model, INPUTS, torch.tensor([[0.8, 0.1, 0.1]]))
    with pytest.raises(InputError, match="softmax"):
        check_if_flat(model, INPUTS, torch.eye(3).softmax(-1))
