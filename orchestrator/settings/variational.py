"""The settings of the method `variational`."""

from orchestrator.settings.checking import Section
from orchestrator.settings.sections import Rate
from orchestrator.stages import Stage


class Variational(Section):
    """The phase of variational."""

    STAGE = Stage.VARIATIONAL

    initial_std: Rate = 0.003
    """The standard deviation that every weight starts with."""
    lr: Rate | None = None
    """Adam's first learning rate for the logs of those deviations. Absent: 6 over the steps."""
    kl_weight: Rate = 1.0
    """Multiplies the KL term. 1 is the true ELBO, and less gives a colder posterior."""
