"""A module's function is identified by what it runs, and files never meet others' modules."""

import sys
from importlib import import_module

import pytest

from members.usercode import Code, same_program
from members.usercode.digests import digest_of

IMPORTS = "import dataclasses, functools, torch\nfrom torch import nn\n"
CELL = """
WIDTH, OPTIONS, OFFSETS, ACTIVATION = 16, {"bias": True}, torch.zeros(2), nn.ReLU()
calls, cache, count, DEVICE, UNUSED = [], {}, 0, "cpu", 1

@dataclasses.dataclass
class Config:
    depth: int = 2

CONFIG = Config()
SIZES, MORE, history = {"hidden": 64}, {"rate": 0.125}, {"built": []}

@torch.no_grad()
def scaled(x, factor=3):
    return x * factor

class Net(nn.Module):
    slope, built = 0.25, 0

    def __init__(self):
        super().__init__()
        Net.built += 1

    def forward(self, x):
        return scaled(torch.softmax(x, dim=-1)) + OFFSETS if self.training else x

head = functools.partial(nn.Linear, 7)

def build(num_classes):
    global count
    count += 1
    calls.append(DEVICE)
    cache[num_classes] = 1
    SIZES["outputs"] = num_classes
    MORE.update(outputs=num_classes)
    history["built"].append(num_classes)
    layers = [nn.Linear(WIDTH, WIDTH, **OPTIONS) for _ in range(CONFIG.depth)]
    return nn.Sequential(*layers, ACTIVATION, Net(), head(num_classes))
"""


def notebook(*cells):
    names = {"__name__": "__main__"}
    for cell in cells:
        exec(cell, names)
    return digest_of(names["build"], "__main__")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 16", "= 32"),
        ("True", "False"),
        ("64", "65"),
        ("0.125", "0.75"),
        ("zeros", "ones"),
        ("ReLU", "Tanh"),
        ("Config()", "Config(3)"),
        ("factor=3", "factor=4"),
        ("x * factor", "x + factor"),
        ("0.25", "0.5"),
        ("dim=", "axis="),
        ("if self", "if not self"),
        ("Linear, 7", "Linear, 8"),
        ("nn.Linear, 7", "nn.Embedding, 7"),
        ("ACTIVATION, Net()", "Net(), ACTIVATION"),
    ],
)
def test_any_edit_of_what_a_function_uses_changes_its_digest(old, new):
    assert notebook(IMPORTS, CELL.replace(old, new)) != notebook(IMPORTS, CELL)


def test_layout_calls_and_unused_values_do_not():
    commented = CELL.replace("    global", '    """Docs."""\n\n    # A comment.\n    global')
    others = [
        notebook(IMPORTS + CELL),
        notebook(IMPORTS, commented),
        notebook(IMPORTS, CELL, "build(2); UNUSED, DEVICE = 2, 'cuda'"),
    ]
    assert set(others) == {notebook(IMPORTS, CELL)}


def test_a_class_inside_a_function_may_move_to_another_line():
    cell = "def build():\n    class Net:\n        width: int = 3\n    return Net"
    assert notebook(cell) == notebook("\n" * 300 + cell) != notebook(cell.replace("3", "4"))


def project(root, value, line="from pieces import sizes"):
    (root / "pieces").mkdir(parents=True, exist_ok=True)
    (root / "pieces/sizes.py").write_text(f"WIDTH = {value}")
    (root / "entry.py").write_text(f"def build():\n    {line}\n    return sizes.WIDTH")
    return f"{root}/entry.py:build"


@pytest.fixture
def forgetting():
    yield
    for name in ("entry", "pieces", "pieces.sizes"):
        sys.modules.pop(name, None)


@pytest.mark.usefixtures("forgetting")
def test_a_module_that_is_imported_inside_the_function_counts(tmp_path, monkeypatch):
    project(tmp_path, 1)
    monkeypatch.syspath_prepend(tmp_path)
    before = Code.named("entry:build").content()
    assert Code.named("entry:build").content() == before
    sys.modules["pieces.sizes"].WIDTH = 2
    assert Code.named("entry:build").content() != before


@pytest.mark.usefixtures("forgetting")
def test_files_of_the_same_names_stay_apart_from_each_other_and_the_callers(tmp_path, monkeypatch):
    project(tmp_path / "caller", 0)
    monkeypatch.syspath_prepend(tmp_path / "caller")
    callers = import_module("pieces.sizes")
    first, second = (Code.named(project(tmp_path / str(n), n)).load() for n in (1, 2))
    assert [first(), second(), first()] == [1, 2, 1]
    assert import_module("pieces.sizes") is import_module("pieces").sizes is callers


@pytest.mark.usefixtures("forgetting")
def test_an_edit_within_the_same_second_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    assert [Code.named(project(tmp_path, n)).load()() for n in (1, 2, 3)] == [1, 2, 3]


def test_swapping_two_files_makes_another_program():
    assert not same_program({"a.py": "x = 1", "b.py": "x = 2"}, {"a.py": "x = 2", "b.py": "x = 1"})


@pytest.mark.parametrize(
    "tensor", ["torch.tensor([[{}, 0.0]])[:, 0]", "torch.tensor([{}j, 1]).conj()"]
)
def test_a_view_of_a_tensor_counts_by_its_values(tensor):
    def digest(expression):
        return notebook(IMPORTS, f"MEAN = {expression}\ndef build(): return MEAN")

    view = tensor.format(1)
    assert digest(view) == digest(f"torch.tensor({view}.tolist())")
    assert digest(view) != digest(tensor.format(2))
