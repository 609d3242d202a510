"""All code that imports Ray. `cluster.runtime` must set up Ray before any module imports it."""

import sys

from orchestrator.distributed.cluster import runtime

# Users' copies of `cluster/local.py` import it by its old path.
sys.modules[f"{__name__}.runtime"] = runtime
