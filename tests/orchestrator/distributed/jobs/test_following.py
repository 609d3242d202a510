"""A job is seen through, whatever happens to its head."""

import json

import pytest

from members.redaction import redacted
from orchestrator.distributed.jobs import client, dashboard

# With a URI for --out, nothing is fetched.
SENDING = ("submit", "run", "demo", "--out", "memory://runs/first")
DONE = {"status": "SUCCEEDED"}


def failed(error_type, status=None, message="Why it failed"):
    return {"status": "FAILED", "error_type": error_type, "driver_exit_code": status} | {
        "message": message
    }


@pytest.mark.parametrize("streams", [True, False])
def test_each_line_is_shown_once_across_a_silence(head, command, monkeypatch, streams):
    monkeypatch.setattr(dashboard, "ANSWER_SECONDS", 1)
    head.streams = streams
    head.scripts = [["one\n", "tw", "o\n", "silence", "three\n", {}, {}, {}, {}, "four\n", DONE]]
    code, _, err = command(*SENDING)
    lost, back = f"The head at {head.address} does not answer", "The head answers again\n"
    assert (code, err.count(lost), err.count(back), len(head.sent)) == (0, 1, 1, 1)
    others = err.replace(back, "").replace(f"{lost}: waiting up to 60 minutes for it\n", "")
    assert others.partition("\n")[2] == "one\ntwo\nthree\nfour\n"


def test_a_head_that_stays_away_is_given_up(head, command, monkeypatch):
    def unreachable(*_):
        raise dashboard.Unreachable("nothing answers")

    monkeypatch.setattr(dashboard, "WAIT_SECONDS", 0)
    monkeypatch.setattr(client.Jobs, "get", unreachable)
    code, _, err = command(*SENDING)
    assert (code, err.splitlines()[-1]) == (1, "error: gave up after 0 minutes: nothing answers")


@pytest.mark.parametrize(
    "fate",
    ["restart", failed("JOB_SUPERVISOR_ACTOR_DIED"), failed("JOB_ENTRYPOINT_COMMAND_ERROR", -9)],
)
def test_a_lost_job_is_sent_again_with_the_same_order(head, command, fate):
    head.scripts = [["first\n", fate], ["second\n", DONE]]
    code, _, err = command(*SENDING, "--env", "A=1")
    assert (code, err.count("sending it again"), err.count("second\n")) == (0, 1, 1)
    first, second = (order["arguments"] | {"record": None} for order in head.orders)
    assert second == first | {"again": True} != first
    assert head.sent[0]["runtime_env"]["env_vars"] == head.sent[1]["runtime_env"]["env_vars"]


@pytest.mark.parametrize(
    ("fate", "status", "message"),
    [
        ({"status": "STOPPED"}, 1, "has stopped"),
        (failed("JOB_ENTRYPOINT_COMMAND_ERROR", 1), 1, ""),
        (failed("JOB_ENTRYPOINT_COMMAND_ERROR", 2), 2, ""),
        (failed("JOB_ENTRYPOINT_COMMAND_ERROR", -11), 1, "(Why it failed)"),
        (failed("RUNTIME_ENV_SETUP_FAILURE", None, "a\n ERROR: no timn\nb"), 1, "ERROR: no timn"),
    ],
)
def test_a_job_that_was_stopped_or_failed_is_not_sent_again(head, command, fate, status, message):
    head.scripts = [[fate], [DONE]]
    code, _, err = command(*SENDING)
    assert (code, len(head.sent), message in err) == (status, 1, True)


def test_the_local_engine_cannot_be_submitted(head, command):
    code, _, err = command(*SENDING, "--set", "resources.engine=local")
    assert (code, err.count("\n"), head.sent) == (2, 1, [])
    assert "`multiswag submit` needs Ray" in err


def test_sending_again_is_bounded(head, command):
    head.scripts = [["restart"]] * 20
    code, _, err = command(*SENDING)
    assert (code, len(head.sent)) == (1, 1 + client.MOST_RESENDS)
    assert err.endswith("the same command resumes\n")


def test_a_fetch_starts_again_after_a_restart_and_has_the_environment(head, command):
    head.scripts = [[DONE], ["restart"], ['multiswag answers: ["node", 0]\n']]
    code, _, err = command("submit", "run", "demo", "--env", "A=1", "--pip", "timm>=1")
    assert (code, "holds no run on the cluster" in err) == (2, True)
    assert err.startswith("Each node installs the --pip packages once")
    given = [sent["runtime_env"] for sent in head.sent]
    assert [(one["env_vars"]["A"], one["pip"]["packages"]) for one in given] == [
        ("1", ["timm>=1"])
    ] * 3


def test_a_secret_is_only_in_the_jobs_variables(head, command, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2-a")
    head.scripts = [[DONE]]
    options = ("--env", "HF_TOKEN", "--env", "MY_KEY=hunter2=b", "--env", "REGION=somewhere")
    said = command("submit", "tune", *SENDING[2:], *options)[1:]
    said += command(*SENDING, *options, "--detach")[1:]
    variables, _ = (sent["runtime_env"].pop("env_vars") for sent in head.sent)
    assert "hunter2" not in json.dumps([said, head.sent, head.orders])
    assert "--env HF_TOKEN --env MY_KEY" in said[0]
    assert (variables["HF_TOKEN"], variables["MY_KEY"]) == ("hunter2-a", "hunter2=b")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert redacted("hunter2-a, hunter2=b, somewhere") == "***, ***, somewhere"


def test_a_packages_url_is_kept_without_its_password(head, command):
    package = "ours @ https://me:hunter2@example.org/ours.whl"
    head.scripts = [[f"Collecting {package}\n", DONE]]
    said = [command("submit", "tune", *SENDING[2:], "--pip", package)[1]]
    said += [command("submit", shown, *head.jobs)[1] for shown in ("logs", "status")]
    assert all(
        "@ https://***@example.org/ours.whl" in text and "hunter2" not in text for text in said
    )


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--env", "NOT_SET_HERE", "NOT_SET_HERE is not set"),
        ("--env", "hf_hunter2", "that variable is not set"),
        ("--env", "a/hunter2=1", "takes NAME or NAME=VALUE"),
        ("--env", "RAY_ADDRESS=hunter2", "Ray sets RAY_ADDRESS"),
        ("--env", "MY_KEY=hunter2${A}", "for a variable"),
        ("--pip", "-r needs.txt", "takes one package"),
    ],
)
def test_a_bad_option_is_refused_and_no_value_is_shown(head, command, option, value, message):
    code, _, err = command(*SENDING, option, value)
    assert (code, message in err, "hunter2" in err, head.sent) == (2, True, False, [])
