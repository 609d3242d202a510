import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from members import SWAG, Mixture
from members.errors import DivergedError, InputError
from tests.members.cases import HeadFirst, Untraceable, follow, normed_mlp, wander


@pytest.mark.parametrize("snapshots", [0, 1])
def test_fewer_than_two_snapshots_are_refused(snapshots):
    with pytest.raises(InputError, match=f"at least 2 snapshots and has {snapshots}"):
        follow(torch.ones(snapshots, 2), rank=3).posterior()


def test_a_rank_beyond_memory_is_refused_at_once_with_its_size_and_the_way_out():
    with pytest.raises(InputError, match=r"needs 40,000\.0 GB.*lower rank or a later branchout"):
        SWAG(nn.Linear(1000, 1000, bias=False), rank=10**7)


@pytest.mark.parametrize("options", [{"rank": -1}, {"rank": 2.5}, {"centre": "middle"}])
def test_bad_arguments_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        SWAG(nn.Linear(2, 2), **options)


def test_snapshots_that_are_not_finite_give_no_posterior():
    with pytest.raises(DivergedError, match="'bias'"):
        follow(torch.tensor([[1, 1], [1, torch.inf]]), rank=2).posterior()


def test_second_moments_are_kept_for_the_branch_alone():
    model = normed_mlp()
    swag = SWAG(model, rank=2, branchout="7")
    for _ in range(3):
        swag.collect()
    held = {key for key in swag.state_dict() if key.startswith(("squares", "recent"))}
    assert held == {f"{g}/7.{n}" for g in ("squares", "recent") for n in ("weight", "bias")}


def test_the_trunk_of_a_draw_is_the_swa_mean():
    posterior = wander(normed_mlp(), branchout="4")
    moved = {n for n, w in posterior.sample().items() if not torch.equal(w, posterior.mean[n])}
    assert {name.split(".")[0] for name in moved} == {"4", "5", "7"}


@pytest.mark.parametrize("stop", [0, 2, 5])
def test_stopped_and_resumed_is_identical_to_unbroken(stop):
    path = torch.randn(8, 3)
    state = follow(path[:stop], rank=3).state_dict()
    model = nn.Linear(2, 1)
    resumed = SWAG(model, rank=3)
    resumed.load_state_dict(state)
    for row in path[stop:]:
        nn.utils.vector_to_parameters(row.clone(), model.parameters())
        resumed.collect()
    assert resumed.posterior().to_bytes() == follow(path, rank=3).posterior().to_bytes()


def test_a_state_from_other_settings_is_refused():
    swag = SWAG(normed_mlp(), rank=2, branchout="7")
    for _ in range(3):
        swag.collect()
    with pytest.raises(InputError, match="has rank 2, and this SWAG 3"):
        SWAG(normed_mlp(), rank=3, branchout="7").load_state_dict(swag.state_dict())
    with pytest.raises(InputError, match="does not match this branchout"):
        SWAG(normed_mlp(), rank=2, branchout="4").load_state_dict(swag.state_dict())
    with pytest.raises(InputError, match="running centre"):
        SWAG(normed_mlp(), 2, "7", centre="running").load_state_dict(swag.state_dict())
    with pytest.raises(InputError, match="not the state of a SWAG"):
        swag.load_state_dict(normed_mlp().state_dict())


def test_an_untraceable_model_is_ordered_by_its_first_forward_pass():
    model = Untraceable()
    swag = SWAG(model, branchout="norm")
    with pytest.raises(InputError, match="run the model once"):
        swag.collect()
    model(torch.randn(5, 4))
    swag.collect()
    swag.collect()
    assert list(swag.posterior().variance) == [
        "norm.weight",
        "norm.bias",
        "head.weight",
        "head.bias",
    ]
    assert int(model.norm.num_batches_tracked) == 1
    assert not model._forward_pre_hooks


def test_predicting_in_the_middle_of_a_plain_loop_changes_nothing():
    def train(predict):
        torch.manual_seed(0)
        model = normed_mlp()
        data = TensorDataset(torch.randn(40, 4), torch.randint(3, (40,)))
        loader = DataLoader(data, batch_size=8, shuffle=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        swag = SWAG(model, branchout="4")
        for epoch in range(4):
            for inputs, targets in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs), targets).backward()
                optimizer.step()
            swag.collect()
            if predict and epoch:
                Mixture([swag.posterior()]).predict(model, data.tensors[0], 2, loader)
        return model.state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_weights_unfrozen_before_the_first_snapshot_are_sampled():
    model = normed_mlp()
    model[:4].requires_grad_(False)
    swag = SWAG(model)
    model.requires_grad_(True)
    swag.collect()
    swag.collect()
    assert swag.posterior().variance.keys() == swag.posterior().mean.keys()


@pytest.mark.parametrize(
    ("held", "frozen", "stale"),
    [([], [], ("1", "5")), ([1, 5], [], ()), ([1], [1], ("5",)), ([], [1, 5], ("1", "5"))],
)
def test_batch_norm_is_refreshed_only_if_training_moved_its_statistics(held, frozen, stale):
    model = normed_mlp()
    model(torch.randn(9, 4))
    for layer in frozen:
        model[layer].requires_grad_(False)
    swag = SWAG(model)
    for _ in range(3):
        model.train()
        for layer in held:
            model[layer].eval()
        model(torch.randn(9, 4))
        model.eval()
        swag.collect()
        state, swag = swag.state_dict(), SWAG(model)
        swag.load_state_dict(state)
    model.requires_grad_(False)
    assert swag.posterior().stale_norms == stale


def test_tracing_leaves_nothing_in_the_model():
    class Caching(HeadFirst):
        def __init__(self):
            super().__init__()
            self.offsets = None
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            if self.offsets is None:
                self.offsets = torch.arange(x.size(1))
            return super().forward(x + self.offsets)

    model = Caching()
    SWAG(model, branchout="head")
    assert model.offsets is None
    assert model.calls.item() == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.torchscript
def test_torchscript_is_refused_with_the_reason():
    with pytest.raises(InputError, match="TorchScript"):
        SWAG(torch.jit.script(normed_mlp()))


@pytest.mark.parametrize("centre", ["final", "running"])
@pytest.mark.parametrize("store_frozen", [True, False])
def test_weights_unfrozen_later_get_the_posterior_that_they_would_have_had(store_frozen, centre):
    model = normed_mlp()
    throughout = SWAG(model, 3, centre=centre)
    late = SWAG(model, 3, centre=centre, store_frozen=store_frozen)
    for snapshot in range(4):
        if snapshot == 2 and not store_frozen:
            late.follow_unfrozen()
        for weight in (model if snapshot >= 2 else model[4:]).parameters():
            weight.data += torch.randn_like(weight)
        model[:4].requires_grad_(snapshot >= 2)
        late.collect()
        model[:4].requires_grad_(False)
        state, late = late.state_dict(), SWAG(model, 3, centre=centre, store_frozen=store_frozen)
        late.load_state_dict(state)
        model.requires_grad_(True)
        throughout.collect()
    found, expected = late.posterior(), throughout.posterior()
    assert [*found.variance] == [*expected.variance]
    for part in ("mean", "variance", "deviations"):
        torch.testing.assert_close(getattr(found, part), getattr(expected, part))


def test_a_weight_that_was_left_out_and_may_have_moved_is_refused():
    model = normed_mlp()
    model[0].requires_grad_(False)
    swag = SWAG(model, store_frozen=False)
    swag.collect()
    model.requires_grad_(True)
    with pytest.raises(InputError, match=r"'0\.weight' was unfrozen after the first snapshot"):
        swag.collect()
