"""Text and image models from the Hugging Face Hub or a folder, named "hf:NAME".

`download` reads the hub, and tries the model and its preprocessing.
`network` builds a model from its configuration alone, so workers and predictors need neither the
hub nor its cache.
"""

import os
from typing import Any

from members.errors import import_extra


def transformers() -> Any:
    """Import the library only when it is used, with its telemetry off."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Otherwise loading a model without safetensors asks the hub to convert it.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    return import_extra("transformers", "hf")
