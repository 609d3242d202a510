"""Summaries of rows, against whole predictions in float64."""

import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from members import Posterior
from members.errors import DivergedError, InputError
from members.evaluation.calibration.temperature import fit_temperature
from members.evaluation.metrics import LabelledRows
from members.inference import summarising
from members.inference.blocks import Block, BlockAverage
from members.inference.draws import Masked
from members.inference.summarising import DrawingMember, Mix, summarise
from members.likelihoods import UNLABELLED, Categorical, Gaussian, MultiLabel, summaries
from members.likelihoods.averaging import Average, mean_of
from members.likelihoods.classification import MAX_SCORE, from_logits
from members.likelihoods.summaries import needs_summaries
from members.training.validation import validation_scores

ROWS, CLASSES = 9, 40


def drawn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def assert_close(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found.double(), expected.double(), atol=tolerance, rtol=tolerance)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 10**6),
    spreads=st.lists(st.sampled_from([0.5, 3.0, 60.0]), min_size=1, max_size=4),
    temperature=st.sampled_from([None, 0.3, 2.0, 40.0]),
    masks_a_class=st.booleans(),
)
def test_a_summary_has_the_whole_predictions_scores(seed, spreads, temperature, masks_a_class):
    """A spread of 60 takes probabilities out of float32's range, and a temperature back in."""
    draws = [spread * drawn(seed + at, ROWS, CLASSES) for at, spread in enumerate(spreads)]
    shares, labels = drawn(seed, len(draws)).double().softmax(0).tolist(), torch.arange(ROWS)
    blocks, wholes = BlockAverage(), Average()
    for logits, share in zip(draws, shares, strict=True):
        logits[:, -1] -= math.inf if masks_a_class else 0
        blocks.add(Block.of_logits(logits), share)
        wholes.add(from_logits(logits), share)
    block, whole = blocks.result(), wholes.result()
    if temperature:
        block, whole = block.tempered(temperature), whole.tempered(temperature)
    limits = [MAX_SCORE if at % 13 == 0 else 2 + at / 10 for at in range(CLASSES)]
    summary = block.summary(labels, summarising._floors(limits, block.logs))

    assert_close(summary.log_prob(labels), whole.log_prob(labels))
    assert_close(summary.rejection_scores(), whole.rejection_scores())
    assert summary.top_class.equal(whole.top_class)
    assert (summary.epistemic is None) == (len(draws) == 1)
    for name in ("nll", "accuracy", "ece", "brier", "total_uncertainty"):
        found, expected = (LabelledRows(one, labels).score(name) for one in (summary, whole))
        assert found == pytest.approx(expected, abs=2e-4)
    if max(spreads) < 60:  # Otherwise the draws' share of the entropy may be 0 / 0.
        assert_close(summary.aleatoric, whole.aleatoric)
    (covered, sizes), expected = (one.region_stats(limits, labels) for one in (summary, whole))
    assert covered.tolist() == expected[0].flatten().tolist()
    assert sizes.tolist() == expected[1].tolist()


def test_a_curve_gives_the_closed_form_at_any_temperature():
    """One class above many equal ones makes the sharpest bend that a single gap can."""
    classes, gaps = 50_000, torch.tensor([0.0, 0.3, 1, 4, 12, 40, 300])
    logits = torch.zeros(len(gaps), classes)
    logits[:, 0] = gaps
    labels = torch.ones(len(gaps), dtype=torch.long)
    summary = Block.of_logits(logits).label_summary(labels, with_curve=True)
    for temperature in torch.linspace(math.log(0.05), math.log(50), 97).double().exp()[1:-1]:
        expected = -(gaps / temperature).double().logaddexp(torch.tensor(math.log(classes - 1)))
        assert_close(summary.tempered(float(temperature)).log_prob(labels), expected)


@settings(max_examples=8, derandomize=True, deadline=None)
@given(seed=st.integers(0, 10**6), spread=st.floats(0.5, 40), flawless=st.booleans())
def test_curves_fit_the_temperature_that_whole_predictions_do(seed, spread, flawless):
    logits = drawn(seed, 200, CLASSES)
    labels = (3 * logits + (not flawless) * 2 * drawn(seed + 1, 200, CLASSES)).argmax(-1)
    members = [spread * logits, 1.5 * spread * logits]
    curves = [Block.of_logits(one).label_summary(labels, with_curve=True) for one in members]
    expected = fit_temperature(list(map(from_logits, members)), labels)
    # Without a mistake, the fit rests on chances of error near 1e-15, which float64 rounds.
    assert fit_temperature(curves, labels) == pytest.approx(
        expected, rel=1e-2 if flawless else 1e-3
    )


def test_a_curve_is_right_for_classes_in_steps():
    """Groups of equal classes, each far larger than the last, bend the curve at several places."""
    generator, worst = torch.Generator().manual_seed(0), 0.0
    levels = (torch.rand(30, 4, generator=generator) * 8 - 4).exp().cumsum(dim=1)
    logits = -levels.repeat_interleave(torch.tensor([1, 1, 20, 20_000]), dim=1)
    labels = torch.zeros(len(logits), dtype=torch.long)
    summary = Block.of_logits(logits).label_summary(labels, with_curve=True)
    for temperature in (0.051, 0.11, 0.37, 0.8, 1.0, 1.3, 2.9, 7.7, 49.0):
        expected = (logits.double() / temperature).log_softmax(-1)[:, 0]
        found = summary.tempered(temperature).log_prob(labels)
        worst = max(worst, float((found - expected).abs().max()))
        entropy = torch.distributions.Categorical(logits=logits.double() / temperature).entropy()
        assert_close(summary.tempered(temperature).total, entropy, 2e-3)
    assert worst < 1e-4


def test_equal_outputs_are_not_counted_as_right():
    labels = torch.arange(ROWS)
    summary = Block.of_logits(torch.zeros(ROWS, CLASSES)).summary(labels)
    assert summary.errors(labels).sum() == ROWS - 1
    assert summary.variation(labels) == 0


def test_a_summary_refuses_other_labels():
    summary = Block.of_logits(drawn(0, ROWS, CLASSES)).summary(torch.arange(ROWS))
    with pytest.raises(InputError, match="same labels each time"):
        summary.log_prob(torch.arange(ROWS).flip(0))


@pytest.mark.parametrize(
    ("likelihood", "targets", "expected"),
    [
        (Categorical(["word"] * 18_000), 900, False),
        (Categorical(["word"] * 18_000), 1000, True),
        (Categorical(["kind"] * 1000), 100_000, False),
        (Categorical(["kind"] * 1000), 200_000, True),
        (Categorical(["kind"] * 100), 10**9, False),
        (MultiLabel(["label"] * 5000), 10**6, False),
        (Gaussian(), 10**9, False),
    ],
)
def test_only_many_classes_in_many_rows_are_summarised(likelihood, targets, expected):
    assert needs_summaries(likelihood, targets) == expected


def two_members(spoiled=False):
    """Members that share a network for tokens, and the logits of each of their three draws."""
    model, members, logits = nn.Linear(5, CLASSES), {}, []
    inputs = drawn(0, 8, 6, 5)
    for number in (3, 7):
        mean = {"weight": drawn(number, CLASSES, 5), "bias": drawn(number, CLASSES)}
        mean["bias"][0] += math.nan if spoiled and number == 7 else 0
        variance = {name: torch.full_like(one, 0.3) for name, one in mean.items()}
        deviations = {name: one.new_zeros(0, *one.shape) for name, one in mean.items()}
        posterior = Posterior(mean, {}, variance, deviations)
        members[number] = DrawingMember(model, posterior, [1, 2, 3], None, None, inputs)
        weights = (posterior.sample_branch(key, None) for key in (1, 2, 3))
        logits.append([nn.functional.linear(inputs, **one) for one in weights])
    labels = (drawn(1, 8, 6).abs() * 10).long()
    labels[2:4] = labels[5, 1:] = UNLABELLED
    pairs = zip(inputs.split(2), labels.split(2), strict=True)
    batches = [(Masked(x, y != UNLABELLED), y[y != UNLABELLED]) for x, y in pairs]
    return members, batches, [[one[labels != UNLABELLED] for one in own] for own in logits]


MIXES = {"both": Mix((0, 1), "scores", limit=3.0), "each": Mix((0, 1), "label", 2.0, pooled=False)}


def test_members_meet_before_a_probability_is_scored():
    members, batches, logits = two_members()
    labels = torch.cat([own for _, own in batches])
    found = summarise(members, batches, CLASSES, MIXES)
    chances = torch.stack([torch.stack(own) for own in logits]).double().softmax(-1)
    mean, rows = chances.mean(dim=(0, 1)), torch.arange(len(labels))
    assert_close(found.mixes["both"].log_label, mean[rows, labels].log())
    assert_close(found.mixes["both"].total, torch.special.entr(mean).sum(-1))
    assert_close(found.mixes["both"].aleatoric, torch.special.entr(chances).sum(-1).mean((0, 1)))
    assert_close(found.each[1], chances[1][:, rows, labels].log().T)
    tempered = mean_of((mean_of(map(from_logits, own)) for own in logits), 2.0)
    assert_close(found.mixes["each"].log_label, tempered.log_prob(labels))


def test_no_number_depends_on_which_batches_go_together(monkeypatch):
    monkeypatch.setattr(summarising, "CPU_BLOCK_VALUES", 5 * CLASSES)
    members, batches, _ = two_members()
    together = summarise(members, batches, CLASSES, MIXES)
    monkeypatch.setattr(summarising, "CHUNK_VALUES", 1)
    apart = summarise(members, batches, CLASSES, MIXES)
    for name in MIXES:
        torch.testing.assert_close(
            vars(apart.mixes[name]), vars(together.mixes[name]), atol=0, rtol=0
        )
    assert summarise(members, batches[1:2], CLASSES, MIXES) is None


def test_a_large_batch_is_validated_in_blocks_during_training(monkeypatch):
    outputs, labels = drawn(0, 2, 8, 6, CLASSES), (drawn(1, 8, 6).abs() * 10).long()
    labels[0], labels[1] = UNLABELLED, outputs[1, 1].argmax(-1)
    trainer = SimpleNamespace(model=nn.Identity(), outputs=lambda _: outputs)
    arguments = trainer, [(None, labels)], Categorical(["word"] * CLASSES)
    expected = validation_scores(*arguments)
    monkeypatch.setattr(summaries, "FEW_CLASSES", 0)
    monkeypatch.setattr(summaries, "MOST_RANKED_VALUES", 0)
    monkeypatch.setattr(summarising, "CPU_BLOCK_VALUES", 5 * CLASSES)
    monkeypatch.setattr(Categorical, "predict", lambda *_: pytest.fail("a whole prediction"))
    assert_close(torch.tensor(validation_scores(*arguments)), torch.tensor(expected))


def test_the_member_whose_outputs_are_not_finite_is_named():
    members, batches, _ = two_members(spoiled=True)
    with pytest.raises(DivergedError) as raised:
        summarise(members, batches, CLASSES, MIXES)
    assert raised.value.member == 7
