import tomli_w

from orchestrator import pipeline
from tests.orchestrator.cases import LOCAL, birds, on_table

CLEARS = "\x1b[2J"


def test_names_from_the_data_cannot_command_the_terminal(tmp_path, command, monkeypatch):
    monkeypatch.setattr(pipeline, "report_files", lambda folder: {})
    table = birds().rename(columns={"wing": f"wing{CLEARS}"}).replace({"auk": f"auk{CLEARS}"})
    table.loc[7, f"wing{CLEARS}"] = 1e9
    settings = LOCAL | {"ensemble": {"members": 1, "methods": ["multiswa"]}, "train.epochs": 2}
    experiment = on_table(tmp_path, table).override(settings | {"evaluate.shifts": []})
    (tmp_path / "e.toml").write_text(tomli_w.dumps(experiment.to_table()))
    birds().to_csv("other.csv", index=False)
    for line, status in (
        ("run e.toml --out run", 0),
        ("export run --out model", 0),
        ("predict model birds.csv --out o.csv", 0),
        ("predict model other.csv --out o.csv", 2),
    ):
        code, *said = command(*line.split())
        assert code == status and "\x1b" not in "".join(said), said
        assert ("wing\\x1b[2J" in "".join(said)) != line.startswith("export")
    assert "\x1b" not in (tmp_path / "run/run.log").read_text()
