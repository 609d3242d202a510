import copy

import pytest
import torch
from scipy import stats

from members.likelihoods import (
    Categorical,
    Gaussian,
    GaussianMixture,
    MultiLabel,
    SeveralTargets,
    likelihood_of,
)
from members.likelihoods.averaging import mean_of
from members.likelihoods.distilled import SAMPLES, Distilled

MIXTURE = GaussianMixture(10.0, 3.0, components=3)
EVERY = [
    Categorical(["a", "b", "c"]),
    MultiLabel(["a", "b"]),
    Gaussian(10.0, 3.0),
    MIXTURE,
    SeveralTargets(["a", "b"], [MIXTURE, GaussianMixture(-5.0, 0.1, components=3)]),
]
each = pytest.mark.parametrize("inner", EVERY, ids=lambda one: type(one).__name__)


def generator():
    return torch.Generator().manual_seed(0)


@each
def test_the_shares_split_the_uncertainty_and_leave_the_distribution_alone(inner):
    student = Distilled(inner)
    outputs = torch.randn(6, student.outputs, generator=generator())
    outputs[:, inner.outputs :] = torch.tensor(0.3).logit()
    found, whole = student.predict(outputs), inner.predict(outputs[:, : inner.outputs])
    targets = torch.zeros(whole.target_shape) if whole.discrete else whole.mean + whole.std
    for ours, theirs in ((found, whole), (found.tempered(2), whole.tempered(2))):
        torch.testing.assert_close(ours.log_prob(targets), theirs.log_prob(targets))
        torch.testing.assert_close(ours.total, theirs.total)
        torch.testing.assert_close(ours.epistemic, 0.3 * theirs.total, rtol=1e-6, atol=0)
    assert copy.deepcopy(likelihood_of(student.describe())) == student


@each
def test_the_loss_is_least_at_the_ensembles_mean_and_uncertainties(inner):
    draws = torch.randn(4, 1, inner.outputs, generator=generator()).expand(4, 300, -1)
    teacher, student = mean_of(map(inner.predict, draws)), Distilled(inner)
    lesson = student.lesson(teacher, generator())
    outputs = (0.1 * torch.randn(student.outputs, generator=generator())).requires_grad_()
    optimizer = torch.optim.Adam([outputs], lr=0.05)
    for _ in range(200):
        optimizer.zero_grad()
        student.loss(outputs.expand(300, -1), lesson).backward()
        optimizer.step()
    found, first = student.predict(outputs.detach()[None]), teacher[:1]
    assert ((found.mean - first.mean).abs() < 0.07 * first.total.sqrt()).all()
    torch.testing.assert_close(found.total, first.total, rtol=0.12, atol=0)
    torch.testing.assert_close(found.epistemic, first.epistemic, rtol=0.12, atol=0)


@pytest.mark.parametrize("temperature", [1, 3])
def test_the_gradient_at_a_temperature_is_that_of_hinton_et_al(temperature):
    student, (wanted, own) = Distilled(EVERY[0]), torch.randn(2, 1, 5, generator=generator())
    lesson = student.lesson(student.predict(wanted), generator())
    student.loss(own.requires_grad_(), lesson, temperature=temperature).backward()
    ours, theirs = ((one[:, :3] / temperature).softmax(1) for one in (own, wanted))
    torch.testing.assert_close(own.grad[:, :3], temperature * (ours - theirs))


def test_a_regressions_lesson_is_drawn_from_the_mixture():
    teacher = mean_of(map(MIXTURE.predict, torch.randn(4, 2000, 9, generator=generator())))
    values = Distilled(MIXTURE).lesson(teacher, generator())[:, :SAMPLES]
    levels = torch.cat([teacher.cdf(column) for column in values.T])
    assert stats.kstest(levels, "uniform").statistic < 0.015
