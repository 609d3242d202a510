import pkgutil
import re
import tomllib
from functools import cache
from pathlib import Path

import pytest

from docs.generator import reference
from multiswag import Experiment
from orchestrator.methods import METHODS
from orchestrator.pipeline import prepare

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
READMES = [ROOT / name / "README.md" for name in ("benchmarks", "cluster", "examples")]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *READMES]
MOST_WORDS = 17_000
CODE = ("members", "orchestrator", "multiswag", "cluster", "benchmarks", "examples", "tests")
# Names from other software, placeholders, and names that the code puts together from parts.
NOT_IN_THE_CODE = {
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION", "RAY_AUTH_TOKEN_PATH"),
    *("IamInstanceProfile", "SecurityGroupIds", "initialization_commands", "boto3"),
    *("KUBERAY_SCHEMA", "openAPIV3Schema", "LogSoftmax", "OUT", "p_CLASS"),
    *("curl", "cross_val_score", "Pipeline", "sample_weight", "GridSearchCV"),
    *("label_upper", "conformal_lower", "conformal_upper", "preresnet56", "preresnet110"),
    *("ray_multiswag_progress", "ray_multiswag_busy_workers", "ray_multiswag_lost_workers_total"),
    *("multiswag_drifted_measures", "members/000/"),
    *("furnish", "swag.rnak"),  # A name that the changelog says is gone, and a deliberate typo.
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [
        pytest.param(block, id=page.stem)
        for page in PAGES
        for block in pattern.findall(page.read_text())
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})


@pytest.mark.parametrize("text", blocks("toml"))
def test_example_experiments_are_valid(text):
    assert prepare(Experiment(**tomllib.loads(text)))[0].recipes


@pytest.mark.parametrize("text", blocks("ini"))
def test_experiments_on_a_readers_own_files_have_valid_settings(text):
    assert Experiment(**tomllib.loads(text)) != Experiment()


def quoted(page):
    """The page's inline code."""
    return re.findall(r"`([^`\n]+)`", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@cache
def words_in_the_code():
    files = [path for folder in CODE[:-1] for path in ROOT.glob(f"{folder}/**/*.*")]
    files = [path for path in files if path.suffix in (".py", ".toml", ".yaml", ".sbatch")]
    texts = [f"{path.relative_to(ROOT)} {path.read_text()}" for path in files]
    return set(re.findall(r"\w+", " ".join(texts)))


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / link if link else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((link, anchor))
    assert broken == []


@each_page
def test_named_settings_exist(page):
    keys = Experiment().flat()
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    named = re.findall(rf"(?:`|--set )((?:{sections})\.\w+)[` =]", page.read_text())
    assert {key for key in named if not key.endswith((".py", ".csv", ".json"))} - set(
        keys
    ) <= NOT_IN_THE_CODE


@each_page
def test_named_paths_exist(page):
    paths = [text for text in quoted(page) if re.fullmatch(rf"({'|'.join(CODE)})/[\w/.]*", text)]
    assert {path for path in paths if not (ROOT / path).exists()} <= NOT_IN_THE_CODE


@each_page
def test_names_occur_in_the_code(page):
    names = [re.match(r"([A-Za-z_]\w*)(\(.*\))?$", text) for text in quoted(page)]
    known = words_in_the_code() | set(METHODS) | NOT_IN_THE_CODE
    assert {name[1] for name in names if name} - known == set()


def test_the_methods_page_lists_every_method():
    assert set(METHODS) <= set(quoted(ROOT / "docs/methods.md"))


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= MOST_WORDS


def test_only_the_changelog_names_older_versions():
    older = re.compile(r"(multiswag|version) 0\.\d|(older|earlier) (version|format)", re.IGNORECASE)
    pages = [page for page in PAGES if page.name != "CHANGELOG.md"]
    assert [page.name for page in pages if older.search(page.read_text())] == []


def test_the_reference_has_every_setting_with_its_default_and_limits():
    rows = dict(re.findall(r"^\| `(\S+)` \|(.*)", reference.settings(), re.MULTILINE))
    assert set(Experiment().flat()) <= set(rows)
    assert re.search(r"`4`.*at least 1, at most 100,000", rows["ensemble.members"])


def test_the_reference_has_nested_commands_and_their_options():
    assert "--follow" in reference.commands().partition("## multiswag submit logs")[2]


def test_the_references_python_names_exist():
    """mkdocstrings skips a missing attribute without a word."""
    for name, attributes in reference.ATTRIBUTES.items():
        owner = pkgutil.resolve_name(name)
        known = {*dir(owner), *getattr(owner, "__annotations__", ())}
        assert set(attributes.split()) <= known, name
