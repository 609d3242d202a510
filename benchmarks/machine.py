"""Name the device, and any package that `gpu.sh` needs and this Python lacks."""

import argparse
import re
import sys
import tomllib
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

# Only Ray, URLs, spreadsheets and timm's networks need these.
UNUSED = {"ray", "aiohttp", "requests", "openpyxl", "timm"}


def is_installed(name: str) -> bool:
    try:
        return bool(version(name))
    except PackageNotFoundError:
        return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_known_args()[0].device
    project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())
    names = {re.split(r"[^\w-]", line)[0] for line in project["project"]["dependencies"]}
    needed = sorted(names - UNUSED | {"pytest", "hypothesis"})
    if missing := [name for name in needed if not is_installed(name)]:
        print(f"Missing packages, for which steps may fail: {' '.join(missing)}", flush=True)

    import torch

    if device != "cpu" and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} sees no GPU; --quick --device cpu needs none")
    name = "The CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"{name}, with PyTorch {torch.__version__}")
    sys.exit(bool(missing))
