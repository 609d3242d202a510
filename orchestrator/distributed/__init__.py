"""All code that imports Ray. No package here imports it before `cluster.runtime` has set it up."""

import sys

from orchestrator.distributed.cluster import runtime

# Users' copies of `cluster/local.py` import it by its old path.
sys.modules[f"{__name__}.runtime"] = runtime
