import math
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import solve_discrete_lyapunov
from scipy.stats import hmean
from torch import nn

from benchmarks import modes
from members import SWAG
from members.data.batches import Vectors
from members.posteriors.stored import Snapshots, StoredPosterior
from members.training import schedules
from members.training.schedules import Cycles
from members.training.sgmcmc import SGMCMC, Langevin, cycle_shares
from members.training.trainer import Recipe, Trainer

MEAN, COVARIANCE = torch.tensor([1.0, -2.0]), torch.tensor([[1.0, 0.6], [0.6, 0.5]])


def chains(rule, schedule, steps, weight_decay=0.0):
    """Where 8,000 chains on the Gaussian end."""
    points, precision = torch.zeros(8000, 2), COVARIANCE.inverse()
    diffusion = SGMCMC({"x": points}, rule, weight_decay)
    for step in range(steps):
        points.grad = (points - MEAN) @ precision
        diffusion.step(schedule(step / steps), step)
    return points


@pytest.mark.parametrize("temperature", [1, 0.25])
@pytest.mark.parametrize(("friction", "lr"), [(1, 0.02), (0.2, 0.004)], ids=["sgld", "sghmc"])
@pytest.mark.parametrize("cyclical", [False, True])
def test_chains_end_in_a_known_gaussian_at_its_temperature(friction, lr, temperature, cyclical):
    cycles = Cycles(900, 2, sampling=0.9)
    falling = partial(schedules.power_decay, lr=2 * lr, offset=0.1)
    schedule = partial(cycles.cosine, lr=2 * lr) if cyclical else falling
    points = chains(
        Langevin(friction, temperature, cycles.is_sampling if cyclical else None), schedule, 900
    )
    torch.testing.assert_close(points.mean(0), MEAN, atol=0.04, rtol=0)
    torch.testing.assert_close(points.T.cov(), temperature * COVARIANCE, atol=0, rtol=0.08)


def test_a_long_step_has_the_covariance_of_the_update_equations():
    """(θ, v) is a linear system, so its stationary covariance solves a Lyapunov equation."""
    lr, friction, decay, eye = 0.1, 0.5, 2.0, np.eye(2)
    pull = lr * (COVARIANCE.inverse().numpy() + decay * eye)
    system = np.block([[eye - pull, (1 - friction) * eye], [-pull, (1 - friction) * eye]])
    expected = solve_discrete_lyapunov(system, 2 * lr * friction * np.tile(eye, (2, 2)))[:2, :2]
    points = chains(Langevin(friction, 1), lambda _: lr, 100, decay)
    np.testing.assert_allclose(points.T.cov(), expected, atol=0.015)


def test_exploration_has_no_noise():
    points = chains(Langevin(1, 1, noisy=lambda step: False), lambda _: 0.1, 300)
    torch.testing.assert_close(points, MEAN.expand(8000, 2))


def test_the_loop_samples_the_posterior_of_a_linear_regression():
    """Each output is a chain. The mean loss, temperature 1/N and decay λ/N give the posterior."""
    rows, precision, inputs = 12, 3.0, torch.randn(12, 1)
    targets = 2 * inputs + torch.randn(rows, 1)
    model = nn.Linear(1, 3000, bias=False)
    recipe = Recipe(
        400, lambda _: 0.02, weight_decay=precision / rows, langevin=Langevin(1, 1 / rows)
    )
    data = Vectors(inputs, targets, rows)
    trainer = Trainer(model, data, recipe, 0, loss=lambda f, y: (f - y).square().mean(0).sum() / 2)
    list(trainer.steps())
    variance = 1 / (precision + float(inputs.square().sum()))
    found = model.weight.detach()
    assert found.mean() == pytest.approx(variance * float((inputs * targets).sum()), abs=0.02)
    assert found.var() == pytest.approx(variance, rel=0.08)


def sampling():
    torch.manual_seed(0)
    model, cycles = nn.Linear(3, 2), Cycles(12, 2, 0.5)
    data = Vectors(torch.randn(12, 3), torch.arange(12) % 2, 4)
    recipe = Recipe(
        4,
        partial(cycles.cosine, lr=0.1),
        langevin=Langevin(0.5, 0.1, cycles.is_sampling),
        snapshot_steps=cycles.sample_steps(2),
    )
    return Trainer(model, data, recipe, 0, swag=SWAG(model, rank=4))


def test_a_chain_resumes_to_the_same_bits_and_its_draws_are_its_samples():
    unbroken, broken, resumed = sampling(), sampling(), sampling()
    path = [unbroken.model.weight.detach().clone() for _ in unbroken.steps()]
    list(islice(broken.steps(), 5))
    resumed.restore(broken.state())
    list(resumed.steps())
    torch.testing.assert_close(resumed.state(), unbroken.state(), rtol=0, atol=0)
    samples = Snapshots(StoredPosterior(resumed.swag.posterior()))
    drawn = [
        samples.sample_branch(key, None)["weight"] for key in samples.draw_keys(7, 1, range(4))
    ]
    torch.testing.assert_close(drawn, [path[step] for step in (11, 9, 5, 3)])


@given(
    st.integers(1, 7), st.integers(2, 30), st.integers(0, 6), st.floats(0.01, 1), st.integers(1, 5)
)
def test_cycles_fall_and_restart_and_sample_at_their_ends(count, length, rest, share, each):
    steps = count * length + rest % count
    cycles = Cycles(steps, count, share)
    linear = [cycles.linear(step / steps, lr=1.0, final_lr=0.1) for step in range(steps)]
    cosine = [cycles.cosine(step / steps, lr=1.0) for step in range(steps)]
    ends = [step for step in range(steps) if linear[step] == 0.1]
    assert (len(ends), ends[-1], cycles.sample_steps(1)) == (count, steps - 1, tuple(ends))
    for rates in (linear, cosine):
        assert [at for at in range(steps - 1) if rates[at + 1] >= rates[at]] == ends[:-1]
        assert [rates[(end + 1) % steps] for end in ends] == pytest.approx([1] * count)
    samples = cycles.sample_steps(each)
    assert set(ends) <= set(samples) <= set(filter(cycles.is_sampling, range(steps)))
    assert sorted(set(samples)) == list(samples)
    assert len(samples) <= each * count


def test_the_schedules_have_their_published_values():
    assert Cycles(400, 4).cosine(125 / 400, lr=0.5) == pytest.approx((math.sqrt(0.5) + 1) / 4)
    assert schedules.power_decay(0.2, lr=0.043, offset=0.001) == pytest.approx(0.043 * 201**-0.55)
    assert sum(map(Cycles(400, 4, 0.2).is_sampling, range(400))) == 80


def test_a_cycle_weighs_as_the_harmonic_mean_of_its_likelihoods():
    likelihoods = [0.2, 0.4, 0.1, 0.1, 0.3]
    shares = cycle_shares([math.log(one) - 9000 for one in likelihoods], [0, 0, 1, 1, 1])
    ratio = hmean(likelihoods[:2]) / hmean(likelihoods[2:])
    assert sum(shares[:2]) / sum(shares[2:]) == pytest.approx(ratio)
    assert (len(set(shares)), min(cycle_shares([0, -9000], [0, 1])) > 0) == (2, True)


@pytest.mark.slow
def test_csgld_covers_the_25_gaussians_and_sgld_does_not():
    points = torch.randn(9, 2, requires_grad=True)
    centres = torch.cartesian_prod(modes.LINE, modes.LINE)
    (-torch.cdist(points, centres).square() / 0.06).logsumexp(1).sum().backward()
    torch.testing.assert_close(modes.gradient(points), -points.grad, atol=1e-3, rtol=1e-3)
    assert modes.modes_covered("cSGLD", 0) >= 24
    assert modes.modes_covered("SGLD", 0) <= 8
