from collections import Counter

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from members import Mixture, Posterior
from members.evaluation import metrics
from members.likelihoods.averaging import average_by_halves
from members.likelihoods.classification import from_logits
from orchestrator.actor.worker import Worker
from orchestrator.evaluator import scoring
from orchestrator.evaluator.scoring import Refresh, Scorer
from orchestrator.evaluator.shards import Shard, merge, plan_shards
from orchestrator.methods import METHODS
from orchestrator.pipeline import prepare
from orchestrator.store.runs import RunFolder, Scored
from tests.orchestrator.cases import CPU, TINY


@pytest.fixture(scope="module")
def plan():
    return prepare(TINY)[0]


@pytest.fixture(scope="module")
def scorer(reference):
    return scorer_of(*prepare(TINY), reference)


def scorer_of(plan, data, run):
    return Scorer(plan, Worker(data, RunFolder(run).storage, CPU), "test", plan.conditions)


def shards_of(member, draws, batches, workers):
    return plan_shards(member, {"multiswag": draws}, {"multiswag": batches}, workers)["multiswag"]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(1, 6), st.integers(1, 40))
def test_shards_cover_each_draw_of_each_batch_once(counts, batches, workers):
    draws = dict(zip("abcde", counts, strict=False))
    by_method = plan_shards(0, draws, dict.fromkeys(draws, batches), workers)
    shards = [shard for some in by_method.values() for shard in some]
    covered = Counter(
        (s.method, draw, batch) for s in shards for draw in s.draws for batch in s.batches
    )
    wanted = [(name, d, b) for name in draws for d in range(draws[name]) for b in range(batches)]
    assert covered == Counter(wanted)
    assert all(shard.draws and shard.batches for shard in shards)
    if sum(counts) >= workers:
        assert all(len(shard.batches) == batches for shard in shards)


@pytest.mark.parametrize(("workers", "shards"), [(1, 1), (4, 4), (16, 21)])
def test_a_member_is_cut_only_to_keep_workers_busy(workers, shards):
    assert len(shards_of(0, 7, 5, workers)) == shards


@pytest.mark.parametrize("workers", [1, 3, 16])
def test_11_rows_and_7_draws_give_the_same_on_any_number_of_workers(
    reference, plan, scorer, workers
):
    posterior = Posterior.load(reference / "members/001/swag.safetensors")
    shards = shards_of(1, 7, len(scorer.batches), workers)
    assert len(shards) >= workers
    found = merge({shard: scorer.score(plan, shard, posterior) for shard in reversed(shards)})
    expected = RunFolder(reference).read_scored("multiswag", 1)
    assert found.each.shape == (11 * 5 + 13, 7)
    assert torch.equal(found.each, expected.each)
    torch.testing.assert_close(vars(found.prediction), vars(expected.prediction), rtol=0, atol=0)


@given(st.integers(1, 23), st.integers(1, 60))
def test_no_cut_changes_a_bit_even_of_near_certain_predictions(draws, workers):
    """Their log-probabilities are so near 0 that float32 shows float64's rounding."""
    logits = torch.randn(draws, 35, 3) + torch.tensor([25.0, 0, 0])

    def scored(shard):
        rows = slice(5 * shard.batches.start, 5 * shard.batches.stop)
        mine = logits[shard.draws.start : shard.draws.stop, rows]
        prediction = average_by_halves(
            range(len(mine)), lambda some: from_logits(mine[some[0]]) if len(some) == 1 else None
        )
        return Scored(prediction, mine[..., 0].T, torch.ones(len(mine)))

    whole, cut = (
        merge({shard: scored(shard) for shard in shards_of(0, draws, 7, count)})
        for count in (1, workers)
    )
    torch.testing.assert_close(vars(cut.prediction), vars(whole.prediction), rtol=0, atol=0)
    assert torch.equal(cut.each, logits[..., 0].T)
    torch.testing.assert_close(whole.prediction.mean, logits.softmax(-1).mean(0), rtol=1e-5, atol=0)


@pytest.mark.parametrize("method", TINY.ensemble.methods)
def test_the_table_holds_the_scores_of_the_public_mixture(finished, scorer, method):
    posterior = Posterior.load(finished / f"members/000/{METHODS[method].phase.name}.safetensors")
    mixture = Mixture([posterior if method == "multiswag" else posterior.at_mean()])
    inputs = scorer.rows["test"].shifted_inputs(slice(11), "gaussian_noise", 5, seed=0)
    prediction = mixture.predict(scorer.model, inputs, 7, Refresh.of(scorer.train, TINY, 0))

    table = pd.read_csv(finished / "results.csv").set_index(
        ["method", "members", "shift", "severity"]
    )
    rows = table.sort_index().loc[method, 1, "gaussian_noise", 5].set_index("metric")
    for name, metric in metrics.METRICS["classification"].items():
        expected = [
            float("nan") if n is None else n for n in metric(prediction, scorer.rows["test"].labels)
        ]
        found = rows.loc[name, ["value", "low", "high"]].tolist()
        assert found == pytest.approx(expected, abs=1e-5, nan_ok=True)


def test_the_table_has_every_method_size_and_shift_and_averages_probabilities(reference, scorer):
    table = pd.read_csv(reference / "results.csv")
    assert ",".join(table) == "method,members,samples,shift,severity,metric,value,low,high"
    assert len(table) == len(table.drop_duplicates(list(table)[:6]))
    assert table["metric"].isin(metrics.METRICS["classification"]).sum() == 3 * 2 * 5 * 11
    assert dict(zip(table["method"], table["samples"], strict=True)) == {
        "deep_ensemble": 1,
        "multiswa": 1,
        "multiswag": 7,
    }
    members = [
        RunFolder(reference).read_scored("multiswag", m).prediction.mean[:11] for m in (0, 1)
    ]
    nll = torch.nn.functional.nll_loss((sum(members) / 2).log(), scorer.rows["test"].labels)
    row = table.query(
        "method == 'multiswag' and members == 2 and severity == 0 and metric == 'nll'"
    )
    assert (row["shift"].item(), row["value"].item()) == ("none", pytest.approx(float(nll)))


def test_each_draws_likelihoods_keep_their_rows_across_chunks(reference, plan, scorer, monkeypatch):
    monkeypatch.setattr(scoring, "CACHE_BYTES", 20_000)
    folder, shard = (
        RunFolder(reference),
        Shard("multiswag", 1, range(7), range(len(scorer.batches))),
    )
    found = scorer.score(plan, shard, folder.read_posterior(1, "swag"))
    test, validation = (scorer.rows[split].labels for split in ("test", "validation"))
    expected = found.prediction.log_prob(torch.cat([test, validation, *[test] * 4]))
    torch.testing.assert_close(found.each.exp().mean(1).log(), expected.float())


def test_the_refresh_takes_as_many_training_rows_as_asked(scorer):
    assert sum(len(labels) for _, labels in Refresh.of(scorer.train, TINY, 0)) == 64
    plan, _ = prepare(TINY.override({"evaluate.bn_examples": "all"}))
    whole = Refresh.of(scorer.train, plan.experiment, 0)
    assert sum(len(labels) for _, labels in whole) == 120


def test_running_out_of_memory_halves_the_batches_and_changes_no_result(reference):
    plan, data = prepare(TINY.override({"evaluate.batch_size": 16}))
    posterior = RunFolder(reference).read_posterior(0, "anneal")

    def score(most):
        def limit(_, inputs):
            if len(inputs[0]) > most:
                raise torch.OutOfMemoryError

        scorer = scorer_of(plan, data, reference)
        scorer.model.register_forward_pre_hook(limit)
        shard = Shard("deep_ensemble", 0, range(1), range(len(scorer.batches)))
        return scorer.score(plan, shard, posterior).each

    torch.testing.assert_close(score(most=3), score(most=16))
    with pytest.raises(torch.OutOfMemoryError):
        score(most=0)
