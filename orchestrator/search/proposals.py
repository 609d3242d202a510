"""Candidates that Optuna proposes, each from the results of the trials before it."""

from typing import Any

from members.seeds import derive_seed
from orchestrator.methods import METHODS
from orchestrator.search.axes import Axis, is_whole, reads
from orchestrator.search.candidates import Candidate, tidied
from orchestrator.search.space import Space

# A candidate, and each method's loss with it.
Result = tuple[Candidate, dict[str, float]]


def propose(space: Space, results: list[Result], taken: list[Candidate]) -> Candidate:
    """Return TPE's choice of a candidate that is not `taken`.

    The methods whose training is searched take turns to guide it, so that none is favoured.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    scored = dict.fromkeys(name for _, losses in results for name in losses)
    guides = [name for name in scored if any(reads(METHODS[name], key) for key in space.axes)]
    # Methods with the same phase take one turn between them.
    guides = list({METHODS[name].phase.name: name for name in reversed(guides)}.values())
    guide = guides[len(taken) % len(guides)] if guides else ""
    axes = {key: _distribution(axis) for key, axis in space.axes.items()}
    seed = derive_seed(space.experiment.seed, "optuna", len(taken)) % 2**32
    # Optuna's default of 10 random trials would use up a whole budget.
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=3))
    for candidate, losses in results:
        if guide in losses:
            params = {
                key: axis.index(candidate[key]) if isinstance(axis, list) else candidate[key]
                for key, axis in space.axes.items()
            }
            study.add_trial(
                optuna.trial.create_trial(params=params, distributions=axes, value=losses[guide])
            )
    while True:
        params = study.ask(axes).params
        for tidy in (True, False):
            candidate = {key: _value(space.axes[key], params[key], tidy) for key in axes}
            if candidate not in taken:
                return candidate
        # Among whole numbers, TPE may keep returning to one that was tried.
        study.sampler = optuna.samplers.RandomSampler((seed + len(study.trials)) % 2**32)


def _distribution(axis: Axis) -> Any:
    from optuna import distributions

    if isinstance(axis, list):
        return distributions.CategoricalDistribution(range(len(axis)))
    kind = distributions.IntDistribution if is_whole(axis) else distributions.FloatDistribution
    return kind(axis.min, axis.max, log=axis.min > 0)


def _value(axis: Axis, param: Any, tidy: bool) -> Any:
    if isinstance(axis, list):
        return axis[param]
    return tidied(axis, param) if tidy else param
