import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.datasets import load_digits

from members.data.preprocessing.images import ImageFormat
from members.data.shifts import gaussian_blur
from members.deploy import drift
from members.deploy.drift import Reference


def sample(generator, rows):
    """Continuous, tied, rare and constant measures."""
    columns = [
        *generator.normal(size=(8, rows)),
        generator.lognormal(size=rows),
        generator.poisson(2, rows),
        generator.random(rows) < 0.03,
        np.zeros(rows),
    ]
    return np.stack(columns, axis=1).astype(np.float32)


NAMES = list("abcdefghijkl")


@given(st.integers(0, 99), st.integers(40, 300))
def test_the_distance_is_just_below_scipys_and_chunks_add_up(seed, rows):
    generator = np.random.default_rng(seed)
    held_out, batch = sample(generator, 500), sample(generator, rows)
    batch[:, 0] += 2
    reference = Reference.fit(NAMES, held_out)
    whole = reference.drifts(reference.tally(batch))
    assert whole == reference.drifts(reference.tally(batch[:7]).plus(reference.tally(batch[7:])))
    exact = stats.ks_2samp(*(one[:, 0].astype(float) for one in (held_out, batch))).statistic
    assert whole[0].measure == "a" and exact - 0.04 < whole[0].distance < exact + 1e-9


@pytest.mark.parametrize("rows", [1, 10, 100, 2000])
@pytest.mark.parametrize("held_out", [30, 1000])
def test_under_five_percent_of_clean_batches_are_reported(rows, held_out):
    generator, reported = np.random.default_rng(0), 0
    for _ in range(10):
        reference = Reference.fit(NAMES, sample(generator, held_out))
        tallies = (reference.tally(sample(generator, rows)) for _ in range(8))
        reported += sum(bool(reference.drifts(tally)) for tally in tallies)
    assert reported < 0.05 * 80


@pytest.mark.parametrize("rows", [1, 5, 30, 400])
def test_the_cut_points_do_not_follow_single_values(rows):
    generator, same = np.random.default_rng(0), 0
    for _ in range(20):
        values = generator.normal(size=(rows, 1))
        nudged = values + generator.normal(0, 1e-4, values.shape)
        ours, theirs = (Reference.fit(["x"], one).cuts for one in (values, nudged))
        same += ours == theirs
    assert same >= 12  # Now and then, a value crosses a point of the grid.


def test_the_cut_points_do_not_show_how_far_out_the_extremes_lie():
    values = np.sort(np.random.default_rng(0).normal(size=(100, 1)), axis=0)
    reference = Reference.fit(["salary"], values)
    values[[0, -1]] *= 1000
    assert Reference.fit(["salary"], values).cuts == reference.cuts


def test_a_value_that_one_group_repeats_is_no_cut_point():
    ages = np.random.default_rng(0).normal(size=12).repeat(50)[:, None]
    assert len(Reference.fit(["age"], ages, groups=12).cuts[0]) < 12


def test_other_groups_are_not_taken_for_drift_but_other_units_are():
    def schools(count):
        return (
            generator.normal(10, 1, (count, 1)) + generator.normal(0, 0.3, (count, 50))
        ).reshape(-1, 1)

    generator = np.random.default_rng(0)
    held_out, batches = schools(12), [schools(30) for _ in range(20)]
    naive, grouped = (Reference.fit(["score"], held_out, groups) for groups in (None, 12))
    assert sum(bool(naive.drifts(naive.tally(batch))) for batch in batches) > 10
    assert not any(grouped.drifts(grouped.tally(batch)) for batch in batches)
    assert grouped.drifts(grouped.tally(2.54 * batches[0]))


def test_rounding_does_not_make_a_repeated_value_drift():
    values = np.repeat([[0.3], [0.7]], 200, axis=0) * np.linspace(1, 1 + 1e-6, 400)[:, None]
    reference = Reference.fit(["uncertainty"], values)
    assert reference.drifts(reference.tally(values * (1 + 3e-6))) == []
    assert reference.drifts(reference.tally(values * 1.01)) != []


def test_blurred_images_drift_in_sharpness_and_others_do_not():
    images = torch.from_numpy(load_digits().images * 15).float()[torch.randperm(1797), None]
    form = ImageFormat(8, 1, mean=[70.0], std=[90.0])
    held_out = drift.of_batch(form, (images[:200] - 70) / 90)
    reference = Reference.fit(form.drift_names, held_out)

    def drifts(batch):
        pixels = batch.round().byte().permute(0, 2, 3, 1)
        return [
            one.measure for one in reference.drifts(reference.tally(form.drift_measures(pixels)))
        ]

    batches = images[200:1000].split(32)
    assert [drifts(batch) for batch in batches] == [[]] * 25
    assert all("sharpness" in drifts(gaussian_blur(batch, 1.0, ())) for batch in batches)
