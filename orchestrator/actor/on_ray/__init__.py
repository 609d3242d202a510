"""Workers as Ray actors: alone, or in a group that trains one member together."""

from orchestrator.startup import import_pytorch

# This is the first module that a new worker imports. A driver has PyTorch already.
import_pytorch()
