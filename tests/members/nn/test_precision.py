import torch
from torch import nn

from members.data.batches import Vectors
from members.nn.precision import widen_pretrained
from members.training.stacking import Stack
from members.training.trainer import Recipe, Trainer

RECIPE = Recipe(1, lambda _: 0.1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.lstm, self.last = nn.Linear(4, 4), nn.LSTM(4, 4), nn.Linear(4, 2)
        self.types = []

    def forward(self, x):
        before = self.first(x)
        within, _ = self.lstm(before)
        after = self.last(within)
        self.types.append([one.dtype for one in (before, within, after)])
        return after


def rows(device):
    return Vectors(torch.randn(8, 4, device=device), torch.arange(8, device=device) % 2, 4)


def test_recurrent_layers_alone_train_outside_autocast(device):
    model = Recurrent().to(device)
    list(Trainer(model, rows(device), RECIPE, 0, autocast=True).steps())
    assert model.types == [[torch.bfloat16, torch.float32, torch.bfloat16]] * 2
    assert not model.lstm._forward_pre_hooks


def test_a_stacks_batch_norm_and_loss_get_float32_under_autocast(device):
    def loss(outputs, targets):
        assert outputs.dtype == torch.float32
        return nn.functional.cross_entropy(outputs, targets)

    def trained(autocast):
        torch.manual_seed(0)
        data, members = rows(device), []
        for seed in range(2):
            layers = nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 2, bias=False)
            model = nn.Sequential(*layers).to(device)
            members.append(Trainer(model, data, RECIPE, seed, loss=loss, autocast=autocast))
        list(Stack(members).steps())
        return [one.state()["model"] for one in members]

    torch.testing.assert_close(trained(True), trained(False), atol=0.02, rtol=0)


def test_a_16_bit_embedding_is_not_taken_for_a_pretrained_model():
    widen_pretrained(model := torch.nn.Embedding(3, 2).bfloat16())
    assert model.weight.dtype == torch.bfloat16
