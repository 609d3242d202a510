"""Every setting declares the first stage that it changes."""

from orchestrator import Experiment
from orchestrator.methods import PHASES
from orchestrator.settings.experiment import CHANGES, settings_of
from orchestrator.stages import OPTIONAL_STAGES, Stage


def test_every_setting_has_one_stage_and_every_stage_has_a_setting():
    by_stage = [settings_of(stage) for stage in Stage]
    assert sorted(key for keys in by_stage for key in keys) == sorted(Experiment().flat())
    assert all(by_stage)


def test_every_setting_of_training_affects_some_phase():
    stages = {Stage.PRETRAINING, *(stage for phase in PHASES.values() for stage in phase.stages)}
    sections = ("train.", "swag.", "cyclic.", "sampler.", "dropout.", "variational.")
    others = {key for key in CHANGES if key.startswith(sections)} - settings_of(*stages)
    assert others == {"train.checkpoint_seconds", "swag.scale", "swag.window"}
    assert stages > OPTIONAL_STAGES


def test_a_phases_learning_rate_is_among_the_settings_that_affect_it():
    for phase in PHASES.values():
        assert phase.lr_setting in settings_of(Stage.PRETRAINING, *phase.stages)
