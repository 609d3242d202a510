"""Bring an older predictor.json, or a predictor's older pickle, to the present format.

A pickle without a version holds objects, which it names by their module. So these classes must stay
where they are: `Bundle`, `RiskCurve`, `Threshold`, `Reference`, `Calibration`, `FileInMemory`,
`Code`, `RowEncoder`, `Bounds`, `Later`, `TrainingRange`, `MissingCodes`, and the networks,
likelihoods, input formats and columns.
"""

from typing import Any

from members.data.preprocessing.names import escaped

# The versions of predictor.json and of a pickle.
FORMAT, PICKLE_FORMAT = 10, 1


def upgrade(manifest: dict[str, Any]) -> dict[str, Any]:
    """Give a manifest the keys that its format lacked, with the values that it was used with."""
    unset = ("temperature", "calibration", "base", "risks", "reference", "abstain", "bounds")
    lacking: dict[str, Any] = {"pooled": False, "tracks": {}, "fingerprint": None}
    manifest = dict.fromkeys(unset) | lacking | manifest
    if not manifest.get("shares"):
        manifest["shares"] = [[1.0] * (len(member) - 1) for member in manifest["members"]]
    network: dict[str, Any] = {"lora": None, "scaling": [], "digest": "", "params": {}}
    manifest["network"] = network | manifest["network"]
    # Classes that were named after folders may not be valid UTF-8.
    classes = list(map(escaped, manifest["likelihood"]["classes"]))
    return manifest | {"likelihood": manifest["likelihood"] | {"classes": classes}}


def upgrade_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """Replace the objects in a pickle without a version by the files that they describe."""
    if "version" in state:
        return state
    bundle, code = state["bundle"], state["bundle"].network.code
    weights = {name: state["shelf"](name).read_bytes() for name in bundle.weight_files}
    files = weights | bundle.description()
    return state | {"version": 1, "files": files, "code_path": code and code.path}
