"""What users wrote for version 0.5.0 still works, and gives the same numbers."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np

import members
import multiswag
import orchestrator

FIXTURES = Path(__file__).parent / "fixtures"


def released_program():
    return runpy.run_path(str(FIXTURES / "released_program.py"))


def assert_as_released(found, name, folder, rtol=1e-3):
    shutil.unpack_archive(FIXTURES / "released-0.5.tar.xz", folder / "then", filter="data")
    expected = json.loads((folder / f"then/{name}.json").read_text())
    assert found.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], rtol=rtol, atol=1e-5, err_msg=key)


def test_the_librarys_objects_give_the_released_numbers(tmp_path):
    program = released_program()
    found = program["numbers_of"](program["objects"](), tmp_path)
    assert_as_released(found, "library", tmp_path)


def test_one_import_gives_every_public_name():
    for package in (members, orchestrator):
        assert all(getattr(multiswag, name) is getattr(package, name) for name in package.__all__)
    others = {"MultiSWAGClassifier", "MultiSWAGRegressor", "__version__"}
    assert {*multiswag.__all__} == {*members.__all__, *orchestrator.__all__, *others}
