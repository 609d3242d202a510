import json
import math
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal, norm
from torch import nn

from members import Mixture, Posterior, files
from members.errors import InputError
from members.seeds import seeded_generator
from tests.members.cases import flat, follow, normed_mlp, wander


def covariance(path, rank, scale):
    deviations = (path - path.mean(0))[::-1][:rank]
    low_rank = deviations.T @ deviations / max(len(deviations) - 1, 1)
    return scale * (np.diag(path.var(0)) + low_rank)


def draws(posterior, count, scale):
    generator = seeded_generator(0)
    return torch.stack([flat(posterior.sample(generator, scale=scale)) for _ in range(count)])


@pytest.mark.parametrize(("scale", "deviation"), [(1, 0.2), (0.25, 0.1), (None, 0.2)])
def test_scale_multiplies_the_variance(scale, deviation):
    posterior = follow(torch.tensor([[-0.2], [0.2]]).expand(2, 20_000), rank=0).posterior()
    assert float(draws(posterior, 1, scale).std()) == pytest.approx(deviation, rel=0.02)


@pytest.mark.parametrize("rank", [0, 1, 3, 20])
def test_draws_have_the_formulas_covariance_across_tensors(rank):
    generator = np.random.default_rng(0)
    path = generator.normal(size=(5, 1)) * [1, -1, 1] + 0.3 * generator.normal(size=(5, 3)) + 2
    sampled = draws(follow(torch.tensor(path), rank).posterior(), 2000, 0.5).numpy()
    expected = covariance(path, rank, 0.5)
    np.testing.assert_allclose(np.cov(sampled.T), expected, atol=0.1 * expected.max())
    np.testing.assert_allclose(sampled.mean(0), path.mean(0), atol=0.05)


@given(st.integers(2, 8), st.integers(0, 9), st.floats(0.1, 2), st.integers(0, 999))
def test_log_prob_matches_a_dense_gaussian(snapshots, rank, scale, seed):
    path = np.random.default_rng(seed).normal(size=(snapshots, 4))
    posterior = follow(torch.tensor(path), rank).posterior()
    weights = posterior.sample(seeded_generator(seed))
    dense = multivariate_normal(path.mean(0), covariance(path, rank, scale))
    assert float(posterior.log_prob(weights, scale)) == pytest.approx(dense.logpdf(flat(weights)))


def test_log_prob_leaves_out_weights_that_never_moved():
    posterior = follow(torch.tensor([[1.0, 5.0], [3.0, 5.0]]), rank=0).posterior()
    weights = {"weight": torch.tensor([[2.5]]), "bias": torch.tensor([5.0])}
    assert float(posterior.log_prob(weights)) == pytest.approx(norm(2, 1).logpdf(2.5))
    with pytest.raises(InputError, match="'bias' is missing"):
        posterior.log_prob({"weight": weights["weight"]})
    with pytest.raises(InputError, match="no density"):
        posterior.at_mean().log_prob(weights)


def test_a_mixtures_density_is_the_mean_of_its_members():
    paths = torch.tensor([[[-1.0, -1.0], [1.0, 1.0]], [[0.0, 0.0], [4.0, 4.0]]])
    mixture = Mixture([follow(path, rank=0).posterior() for path in paths])
    weights = {"weight": torch.ones(1, 1), "bias": torch.ones(1)}
    expected = math.log((norm(0, 1).pdf(1) ** 2 + norm(2, 2).pdf(1) ** 2) / 2)
    assert float(mixture.log_prob(weights)) == pytest.approx(expected)


def test_a_million_weights_take_memory_in_proportion_to_the_rank():
    posterior = wander(nn.Linear(1000, 1000, bias=False), snapshots=8, rank=5)
    assert len(posterior.to_bytes()) == pytest.approx(4e6 * (5 + 2), rel=0.001)
    assert posterior.log_prob(posterior.sample()).isfinite()


def test_changing_a_draw_leaves_the_posterior_alone():
    posterior = wander(normed_mlp(), branchout="7")
    before = posterior.to_bytes()
    for weight in posterior.sample().values():
        weight.zero_()
    assert posterior.to_bytes() == before


@pytest.mark.parametrize("scale", [-1, math.nan, math.inf])
def test_a_meaningless_scale_is_refused(scale):
    with pytest.raises(InputError, match="scale"):
        wander(nn.Linear(2, 2)).sample(scale=scale)


@pytest.mark.parametrize("rank", [0, 3])
def test_a_saved_posterior_gives_the_same_draws_and_buffers(tmp_path, rank):
    model = normed_mlp()
    model.register_buffer("offsets", torch.tensor([0.1, 0.2], dtype=torch.bfloat16))
    model.register_buffer("ids", torch.tensor([2**40 + 1, 7]))
    model.register_buffer("flags", torch.tensor([True, False]))
    posterior = wander(model, rank=rank, branchout="4")
    posterior.save(tmp_path / "p")
    loaded = Posterior.load(str(tmp_path / "p"), model)

    exact = {"rtol": 0, "atol": 0}
    first, second = (p.sample(seeded_generator(1)) for p in (posterior, loaded))
    torch.testing.assert_close(first, second, **exact)
    torch.testing.assert_close(loaded.buffers, dict(model.named_buffers()), **exact)
    assert first.keys() == dict(model.named_parameters()).keys()
    assert (loaded.stale_norms, loaded.snapshots) == (("1", "5"), 4)


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_is_refused_without_running_it(tmp_path):
    torch.save({"weight": Bomb(tmp_path / "ran")}, tmp_path / "model.pt")
    with pytest.raises(InputError, match=r"model\.pt is not a multiswag posterior.*torch\.save"):
        Posterior.load(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_other_tensor_files_are_named_for_what_they_are(tmp_path):
    path = tmp_path / "p"
    safetensors.torch.save_file(nn.Linear(2, 2).state_dict(), path)
    with pytest.raises(InputError, match="plain tensors"):
        Posterior.load(path)
    path.write_bytes(files.encode("checkpoint", {}, {}))
    with pytest.raises(InputError, match="holds a checkpoint, not a posterior"):
        Posterior.load(path)
    header = json.dumps({"kind": "posterior", "version": files.VERSION + 1})
    safetensors.torch.save_file({}, path, metadata={"multiswag": header})
    with pytest.raises(InputError, match="upgrade multiswag"):
        Posterior.load(path)


def test_another_architecture_is_refused_with_the_mismatch(tmp_path):
    wander(nn.Linear(4, 3)).save(tmp_path / "p")
    with pytest.raises(InputError, match=r"'weight' is \[3, 5\] in the model and \[3, 4\]"):
        Posterior.load(tmp_path / "p", nn.Linear(5, 3))
    with pytest.raises(InputError, match=r"'0\.weight' is missing from the posterior"):
        Mixture([tmp_path / "p"]).predict(normed_mlp(), torch.randn(2, 4))


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-1] + bytes([b[-1] ^ 1])])
def test_a_damaged_file_is_named(tmp_path, damage):
    (tmp_path / "hurt").write_bytes(damage(wander(nn.Linear(4, 3)).to_bytes()))
    with pytest.raises(InputError, match=r"hurt.*damaged"):
        Posterior.load(tmp_path / "hurt")


def test_numpy_scalars_are_stored_as_plain_json(tmp_path):
    facts = {"rank": np.int64(3), "lr": np.float32(0.5)}
    (tmp_path / "c").write_bytes(files.encode("checkpoint", {}, facts))
    assert files.read(tmp_path / "c", "checkpoint")[1] == {"rank": 3, "lr": 0.5}
    assert wander(nn.Linear(2, 2), rank=np.int64(3)).rank == 3


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    (tmp_path / "p").write_bytes(b"old")
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        wander(nn.Linear(2, 2)).save(tmp_path / "p")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_file_records_what_kind_of_posterior_it_holds(tmp_path):
    gaussian = follow(torch.randn(3, 2), rank=3).posterior()
    snapshots = replace(gaussian, kind="snapshots")
    for posterior, kind in (
        (gaussian, "gaussian"),
        (snapshots, "snapshots"),
        (gaussian.at_mean(), "point"),
        (snapshots.at_mean(), "point"),
    ):
        posterior.save(path := tmp_path / "posterior")
        assert files.read(path, "posterior")[1]["distribution"] == kind
        assert Posterior.load(path).kind == kind


def test_an_unknown_kind_is_refused_and_an_absent_one_opens(tmp_path):
    saved = follow(torch.randn(3, 2), rank=3).posterior()
    saved.save(path := tmp_path / "posterior")
    groups, metadata = files.read(path, "posterior")
    files.write_whole(path, files.encode("posterior", groups, metadata | {"distribution": "flow"}))
    with pytest.raises(InputError, match="of the kind 'flow': upgrade multiswag"):
        Posterior.load(path)

    del metadata["distribution"]
    files.write_whole(path, files.encode("posterior", groups, metadata))
    found = Posterior.load(path)
    assert found.kind is None
    torch.testing.assert_close(found.sample_branch(0, None), saved.sample_branch(0, None))


def test_a_users_own_base_file_is_not_taken_for_a_runs(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    saved = Posterior.from_model(model, store_frozen=False)
    saved.save(path := tmp_path / "results" / "first" / "posterior.safetensors")
    safetensors.torch.save_file(model[0].state_dict(), tmp_path / "base.safetensors")
    found = Posterior.load(path, model)
    assert found.base == saved.base
    torch.testing.assert_close(found.mean, saved.mean)
