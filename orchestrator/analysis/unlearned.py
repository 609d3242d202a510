"""The health check for runs, methods and members that learned nothing."""

from collections.abc import Iterable, Iterator

from members.evaluation.resampling import LEAST_ITEMS
from orchestrator.analysis.finding import Finding, listed
from orchestrator.analysis.scores import ScoredRun
from orchestrator.analysis.skill import Skill, ranks_classes, skill_of, without_skill
from orchestrator.conditions import CLEAN
from orchestrator.methods import METHODS, PHASES, PRETRAIN


def unlearned(run: ScoredRun) -> Iterator[Finding]:
    skills = run.skills()
    if not max(skills.values()).learned:
        yield _whole_run(skills)
        return
    failed = without_skill(skills)
    for skill, fault in (
        (Skill.CONSTANT, "gave every test row the same answer"),
        (Skill.NONE, "predicted no better than giving every test row the same answer"),
    ):
        if methods := [method for method in failed if skills[method] == skill]:
            yield Finding(
                "unlearned",
                f"{_labels(methods)} {fault}, although other methods learned.",
                _remedy(_settings(methods), skill),
                tuple(methods),
            )
    yield from _members(run, [method for method in skills if method not in failed])


def unlearned_targets(run: ScoredRun) -> Iterator[Finding]:
    """Report those of several targets that were not learned, which pooled scores would hide."""
    method, parts = run.default_method, run.data.rows_by_target("test")
    if not parts or not run.skills()[method].learned:
        return
    clean, failed = run.average(method, CLEAN), []
    for name, rows in zip(run.likelihood.target_names, parts, strict=True):
        own = clean.subset(rows)[:2]
        if len(rows) >= LEAST_ITEMS and not skill_of(*own).learned and not ranks_classes(*own):
            failed.append(f"'{name}'")
    if failed:
        yield Finding(
            "unlearned_target",
            f"For {listed(failed)}, {_labels([method])} is not clearly better than giving every "
            "test row the same answer.",
            "Check those columns and the inputs; then raise train.epochs, or leave them out.",
        )


def left_out(run: ScoredRun) -> list[str]:
    """Return the methods that the verdict must not recommend: all of them, if none learned."""
    skills = run.skills()
    return without_skill(skills) if max(skills.values()).learned else list(skills)


def _whole_run(skills: dict[str, Skill]) -> Finding:
    finding = "No method predicts clearly better than giving every test row the same answer."
    phases = [PHASES[PRETRAIN], *(METHODS[method].phase for method in skills)]
    lower = _either([phase.lr_setting for phase in phases])
    if max(skills.values()) == Skill.CONSTANT:
        remedy = f"The outputs do not depend on the inputs: lower {lower}, and check the inputs."
    else:
        remedy = f"Check the target and the inputs; then raise train.epochs, or lower {lower}."
    return Finding("unlearned", finding, remedy, tuple(skills))


def _members(run: ScoredRun, methods: list[str]) -> Iterator[Finding]:
    """Report members that learned nothing, grouping methods with the same failed members."""
    sources = list(dict.fromkeys(METHODS[method].stored_as for method in methods))
    by_members: dict[tuple[int, ...], list[str]] = {}
    for method in sources if len(run.members) > 1 else ():
        if members := _failed_members(run, method):
            by_members.setdefault(members, []).append(method)
    phases = {METHODS[method].phase for method in sources}
    for members, affected in by_members.items():
        settings = _settings(affected)
        if affected == sources:  # Every phase starts from the same pretrained weights.
            pretraining = PHASES[PRETRAIN].lr_setting
            settings = [pretraining] if len(phases) > 1 else [*settings, pretraining]
        yield Finding(
            "unlearned",
            f"{'Member' if len(members) == 1 else 'Members'} {listed(members)} of "
            f"{_labels(affected)} learned nothing, although others did. That blurs the average, "
            "and shows as uncertainty.",
            _remedy(settings, Skill.CONSTANT),
            tuple(method for method in methods if METHODS[method].stored_as in affected),
        )


def _failed_members(run: ScoredRun, method: str) -> tuple[int, ...]:
    targets, skills = run.targets[CLEAN], {}
    by_target = run.data.rows_by_target("test")
    for member, scored in zip(run.members, run.scored(method), strict=True):
        prediction = scored.prediction[run.spans[CLEAN]]
        skill = skill_of(prediction, targets, by_target)
        # A single network is often too sure of a rare class, and still helps the average.
        is_useful = skill == Skill.NONE and ranks_classes(prediction, targets)
        skills[member] = Skill.SOME if is_useful else skill
    return tuple(without_skill(skills))


def _settings(methods: Iterable[str]) -> list[str]:
    """Return the settings that ruin these methods when too high, the likeliest first."""
    chosen = (METHODS[name] for name in methods)
    return [key for method in chosen for key in (method.phase.lr_setting, *method.spread_settings)]


def _remedy(settings: list[str], skill: Skill) -> str:
    lower = f"Lower {_either(settings)}"
    if skill == Skill.CONSTANT:
        return f"{lower}."
    return f"{lower}; if the training loss is low, raise train.weight_decay instead."


def _either(settings: list[str]) -> str:
    return listed(list(dict.fromkeys(settings)), "or")


def _labels(methods: list[str]) -> str:
    return listed([METHODS[method].label for method in methods])
