"""The example of docs/after.md, command by command."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd

from tests.orchestrator.cases import birds
from tests.orchestrator.conftest import command, no_ray  # noqa: F401
from tests.orchestrator.serving.cases import Client, records, wait_until

PAGE = (Path(__file__).parents[1] / "docs/after.md").read_text()
EXPERIMENT = """
data = {source = "labelled.csv", validation_fraction = 0.2}
train = {epochs = 8, weight_decay = 0.01}
evaluate = {calibration_rows = 0, surface_points = 0}
resources = {engine = "local"}
"""
MAIN = [sys.executable, "-c", "from orchestrator.cli import main; main()"]


def test_train_distil_serve_select_label_continue_and_swap(command, request):  # noqa: F811
    table, clients = birds(400), []
    table[:150].to_csv("labelled.csv", index=False)
    table[150:].drop(columns="kind").to_csv("pool.csv", index=False)
    Path("birds.toml").write_text(EXPERIMENT)

    def follow(block):
        for program, *words in map(shlex.split, block.splitlines()):
            if program != "multiswag":
                subprocess.run([program, *words], check=True)
            elif words[-1] == "&":
                server = subprocess.Popen([*MAIN, *words[:-1], "--port=0"], stdout=subprocess.PIPE)
                request.addfinalizer(lambda s=server: (s.terminate(), s.communicate()))
                clients.append(Client(int(server.stdout.readline().rpartition(b":")[2])))
            else:
                quick = ["--steps=150", "--made-up=2000"] * (words[0] == "distill")
                status, _, said = command(*words, *quick)
                assert status == 0, said

    def answer():
        return clients[0].predict(records(table[-50:])).json()

    first, second = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    follow(first)
    picks, before = pd.read_csv("picks.csv"), answer()["model"]
    table.merge(picks[["ring_id"]]).to_csv("labelled.csv", index=False, header=False, mode="a")
    follow(second)
    assert "Continuing with 40 new row(s)" in Path("runs/second/run.log").read_text()
    wait_until(lambda: answer()["model"] != before)
    labels = [row["label"] for row in answer()["predictions"]]
    assert (labels == table["kind"][-50:]).mean() > 0.9
