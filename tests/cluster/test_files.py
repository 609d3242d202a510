"""The operator's files, checked with no Ray, Docker, Kubernetes, AWS or Slurm running."""

import gzip
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path

import jsonschema
import psutil
import pytest
import typer
import yaml
from packaging.requirements import Requirement

from orchestrator import Experiment, cli
from orchestrator.serving.options import TOKEN_VARIABLE
from tests.cluster.slurm import until

ROOT = Path(__file__).parents[2]
CLUSTER = ROOT / "cluster"
DOCKERFILE = (CLUSTER / "Dockerfile").read_text()
LAUNCHER = (CLUSTER / "launcher.yaml").read_text()
RAYJOB = (CLUSTER / "rayjob.yaml").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())

RAYSERVICE, SERVICE_POLICY = yaml.safe_load_all((CLUSTER / "rayservice.yaml").read_text())
SERVICE = RAYSERVICE["spec"]
CONFIG_MAP, JOB, JOB_POLICY = yaml.safe_load_all(RAYJOB)
RAY_CLUSTER = JOB["spec"]["rayClusterSpec"]
HEAD = RAY_CLUSTER["headGroupSpec"]
(WORKERS,) = RAY_CLUSTER["workerGroupSpecs"]


def container(group):
    (only,) = group["template"]["spec"]["containers"]
    return only


def misspelt(text, key):
    assert f"{key}:" in text
    return text.replace(f"{key}:", f"{key}x:", 1)


@pytest.fixture(scope="module")
def launcher_schema():
    path = distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    return jsonschema.Draft7Validator(json.loads(path.read_text()))


def test_the_launcher_file_fits_rays_schema(launcher_schema):
    launcher_schema.validate(yaml.safe_load(LAUNCHER))


@pytest.mark.parametrize("key", ["auth_mode", "container_name", "min_workers"])
def test_a_misspelt_launcher_file_does_not(launcher_schema, key):
    with pytest.raises(jsonschema.ValidationError, match=f"{key}x"):
        launcher_schema.validate(yaml.safe_load(misspelt(LAUNCHER, key)))


def test_the_launcher_starts_a_private_head_alone():
    launcher = yaml.safe_load(LAUNCHER)
    types = launcher["available_node_types"]
    assert types.pop(launcher["head_node_type"])["resources"] == {"CPU": 0}
    assert [node["min_workers"] for node in types.values()] == [0]
    assert launcher["auth_mode"] == "token"
    start = launcher["head_start_ray_commands"][-1].split()
    assert {"--dashboard-host=127.0.0.1", "--disable-usage-stats"} <= set(start)


def rules_of(node):
    """The rules behind the instance profile that the launcher gives that kind of node."""
    resources = yaml.safe_load((CLUSTER / "aws.yaml").read_text())["Resources"]
    profile = resources[f"{node.title()}Profile"]["Properties"]
    assert profile["InstanceProfileName"] == {"Fn::Sub": f"${{ClusterName}}-{node}"}
    (role,) = profile["Roles"]
    (policy,) = resources[role["Ref"]]["Properties"]["Policies"]
    return policy["PolicyDocument"]["Statement"]


def test_workers_may_read_and_add_files_and_the_head_may_pass_on_only_their_role():
    allowed = {action: rule["Resource"] for rule in rules_of("worker") for action in rule["Action"]}
    writes = {"s3:PutObject", "s3:AbortMultipartUpload"}
    assert allowed.keys() == {"s3:ListBucket", "s3:GetObject", *writes}
    assert all(allowed[action]["Fn::Sub"].endswith("/runs/*") for action in writes)
    (passing,) = [rule for rule in rules_of("head") if "iam:PassRole" in rule["Action"]]
    assert passing["Resource"] == {"Fn::GetAtt": ["WorkerRole", "Arn"]}


def test_the_launcher_names_its_own_group_and_role_so_that_ray_makes_no_wider_ones():
    launcher, stack = yaml.safe_load(LAUNCHER), yaml.safe_load((CLUSTER / "aws.yaml").read_text())
    head, worker = (one["node_config"] for one in launcher["available_node_types"].values())
    assert head["SecurityGroupIds"] == worker["SecurityGroupIds"] != []
    assert head["IamInstanceProfile"] == {"Name": f"{launcher['cluster_name']}-head"}
    assert worker["IamInstanceProfile"] == {"Name": f"{launcher['cluster_name']}-worker"}
    assert stack["Parameters"]["ClusterName"]["Default"] == launcher["cluster_name"]
    ssh_from = re.compile(stack["Parameters"]["SshFrom"]["AllowedPattern"])
    assert ssh_from.fullmatch("203.0.113.7/32") and not ssh_from.fullmatch("0.0.0.0/0")
    for rule in rules_of("head") + rules_of("worker"):
        assert not any("*" in action for action in rule["Action"])
        assert rule["Resource"] != "*" or all(":Describe" in action for action in rule["Action"])


@pytest.mark.parametrize(
    ("cluster", "policy", "ports"),
    [
        (RAY_CLUSTER, JOB_POLICY, {8265}),
        (SERVICE["rayClusterConfig"], SERVICE_POLICY, {8000, 8265}),
    ],
)
def test_other_pods_reach_only_the_ports_that_check_a_token(cluster, policy, ports):
    selector, (inside, outside, *others) = policy["spec"]["podSelector"], policy["spec"]["ingress"]
    assert all(rule["from"] and rule["ports"] == [{"port": 8080}] for rule in others)  # Metrics.
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        assert group["template"]["metadata"]["labels"] == selector["matchLabels"]
    assert inside == {"from": [{"podSelector": selector}]}
    assert {one["port"] for one in outside["ports"]} == ports


def closed(schema):
    """Kubernetes refuses unknown keys without its schemas saying so."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {key: closed(value) for key, value in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    if "items" in schema:
        schema["items"] = closed(schema["items"])
    return schema


@pytest.fixture(scope="module")
def kuberay_schema():
    path = os.environ.get("KUBERAY_SCHEMA")
    if not path:
        pytest.skip("KUBERAY_SCHEMA does not name a JSON schema of KubeRay's RayJob")
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
        return jsonschema.Draft7Validator(closed(json.load(file)))


def test_the_rayjob_fits_kuberays_schema(kuberay_schema):
    kuberay_schema.validate(JOB)


@pytest.mark.parametrize("key", ["backoffLimit", "mode", "maxReplicas", "secretRef", "sizeLimit"])
def test_a_misspelt_rayjob_does_not(kuberay_schema, key):
    _, job, _ = yaml.safe_load_all(misspelt(RAYJOB, key))
    with pytest.raises(jsonschema.ValidationError, match=f"{key}x"):
        kuberay_schema.validate(job)


def test_the_rayjob_runs_a_valid_experiment_from_its_config_map():
    path = Path(shlex.split(JOB["spec"]["entrypoint"])[3])
    mounts = {mount["mountPath"]: mount["name"] for mount in container(HEAD)["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in HEAD["template"]["spec"]["volumes"]}
    assert volumes[mounts[str(path.parent)]]["configMap"]["name"] == CONFIG_MAP["metadata"]["name"]
    experiment = Experiment(**tomllib.loads(CONFIG_MAP["data"][path.name]))
    assert experiment.resources.gpus_per_member == 1


@pytest.mark.parametrize(("status", "calls"), [(0, ""), (1, ""), (2, "job stop multiswag")])
def test_the_rayjob_stops_itself_only_for_a_bad_setting(status, calls):
    stand_ins = f'multiswag() {{ return {status}; }}; ray() {{ printf %s "$*" >&2; }}\n'
    script = stand_ins + CONFIG_MAP["data"]["job.sh"]
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (status, calls)
    assert JOB["spec"]["jobId"] == "multiswag" and JOB["spec"]["backoffLimit"] > 0


def test_a_deleted_workers_pod_outlasts_rays_drain():
    variables = {one["name"]: one["value"] for one in container(WORKERS)["env"]}
    drain = int(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    assert 0 < drain < WORKERS["template"]["spec"]["terminationGracePeriodSeconds"]


def test_the_rayjobs_workers_have_their_own_credentials_and_its_head_no_members():
    assert HEAD["rayStartParams"] == {"num-cpus": "0", "num-gpus": "0"}
    secrets = {container(group)["envFrom"][0]["secretRef"]["name"] for group in (HEAD, WORKERS)}
    created = re.findall(r"create secret generic (\S+)", (CLUSTER / "README.md").read_text())
    assert len(secrets) == 2 and secrets <= set(created)
    assert RAY_CLUSTER["authOptions"] == {"mode": "token"}
    assert RAY_CLUSTER["enableInTreeAutoscaling"]
    assert WORKERS["replicas"] == WORKERS["minReplicas"] == 0


def test_the_files_agree_on_the_image_and_ray():
    image = yaml.safe_load(LAUNCHER)["docker"]["image"]
    assert container(HEAD)["image"] == container(WORKERS)["image"] == image
    assert image in (CLUSTER / "README.md").read_text()
    (version,) = re.findall(r"^ARG RAY_VERSION=(.+)", DOCKERFILE, re.MULTILINE)
    assert RAY_CLUSTER["rayVersion"] == version
    assert image.endswith(f":ray{version}")
    needs = map(Requirement, PROJECT["project"]["dependencies"])
    assert [version in need.specifier for need in needs if need.name == "ray"] == [True]


def test_the_image_gets_what_its_install_needs():
    admitted = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert {"pyproject.toml", PROJECT["project"]["readme"], *packages} <= set(admitted)
    (watcher,) = re.findall(r"/opt/multiswag/(\S+)", LAUNCHER)
    assert watcher in admitted and (ROOT / watcher).exists()
    (extra,) = re.findall(r"^ARG EXTRAS=(.+)", DOCKERFILE, re.MULTILINE)
    assert extra in PROJECT["project"]["optional-dependencies"] and '".[${EXTRAS}]"' in DOCKERFILE


@pytest.mark.parametrize("name", ["Dockerfile", "serve.Dockerfile"])
def test_each_image_has_tritons_compiler_and_finds_gkes_driver(name):
    (packages,) = re.findall(r"apt-get install (.+)", text := (CLUSTER / name).read_text())
    assert {"gcc", "libc6-dev"} <= set(packages.split())
    (path,) = re.findall(r"^ENV LD_LIBRARY_PATH=(\S+)", text, re.MULTILINE)
    assert "/usr/local/nvidia/lib64" in path.split(":")


@pytest.mark.parametrize("name", ["Dockerfile", "serve.Dockerfile"])
def test_each_image_takes_every_extra_and_refuses_a_misspelt_one(name):
    text = (CLUSTER / name).read_text().replace("\\\n", "")
    (check,) = re.findall(r"^RUN (for extra .+)", text, re.MULTILINE)
    every = ",".join(PROJECT["project"]["optional-dependencies"])
    for extras, status in [(every, 0), ("", 0), ("s3,huggingface", 1), ("dependencies", 1)]:
        variables = {"PATH": os.defpath, "EXTRAS": extras}
        assert subprocess.call(["sh", "-c", check], cwd=ROOT, env=variables) == status


def test_the_rayservices_cluster_fits_kuberays_schema_of_a_cluster(kuberay_schema):
    spec = JOB["spec"] | {"rayClusterSpec": SERVICE["rayClusterConfig"]}
    kuberay_schema.validate(JOB | {"spec": spec})


def test_the_serving_image_and_the_rayservice_agree():
    text, cluster = (CLUSTER / "serve.Dockerfile").read_text(), SERVICE["rayClusterConfig"]
    (application,) = yaml.safe_load(SERVICE["serveConfigV2"])["applications"]
    words = json.loads(re.findall(r"^CMD (.+)", text, re.MULTILINE)[0])
    given = typer.main.get_command(cli.app).commands[words[1]].make_context("", words[2:]).params
    assert f" . {given['model']}\n" in text and application["args"]["model"] == str(given["model"])
    assert not given["is_open"] and "open" not in application["args"]
    assert f"EXPOSE {given['port']}\n" in text
    assert f"ARG RAY_VERSION={cluster['rayVersion']}\n" in text
    (extra,) = re.findall(r"^ARG EXTRAS=(.+)", text, re.MULTILINE)
    assert {extra, "ray-serve"} <= PROJECT["project"]["optional-dependencies"].keys()
    head, workers = map(container, (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]))
    assert head["image"] == workers["image"] in (CLUSTER / "README.md").read_text()
    assert [one["name"] for one in workers["env"]] == [TOKEN_VARIABLE]


ADDRESS = "127.0.0.1:1"
HOSTS = ["node1", "node2", "node3"]

# Every program that the Slurm script calls, told apart by the name that it is called by.
STAND_IN = f"""#!{sys.executable} -S
import json, os, sys, time
from pathlib import Path

name, args, env = Path(sys.argv[0]).name, sys.argv[1:], os.environ
folder = Path(env["STAND_INS"])
options = dict(arg.split("=", 1) for arg in args if "=" in arg)
call = dict(name=name, args=args, host=env.get("ON_HOST"), token=env.get("RAY_AUTH_TOKEN"))
call["joined"] = len(list(folder.glob("joined-*")))
with open(folder / "calls", "a") as calls:
    calls.write(json.dumps(call) + "\\n")

if name == "scontrol":
    print(*args[-1].split(","), sep="\\n")
elif name == "python":
    os.execv(sys.executable, [sys.executable, "-S", *args])
elif name == "srun":
    env["ON_HOST"] = options["--nodelist"]
    os.execvp("python", args[args.index("python") :])
elif name == "ray":
    if call["host"] == env.get("BROKEN"):
        sys.exit(1)
    if "--head" in args:
        Path(options["--temp-dir"], "ray_current_cluster").write_text("{ADDRESS}")
    time.sleep({{env.get("LATE"): 1, env.get("ABSENT"): 60}}.get(call["host"], 0))
    (folder / f"joined-{{call['host']}}").touch()
    time.sleep(60)
elif name == "multiswag":
    while env.get("UNTIL") and not (folder / env["UNTIL"]).exists():
        time.sleep(0.1)
    sys.exit(int(env.get("STATUS", 0)))
"""

RAY_MODULE = """
from pathlib import Path

def init(**options):
    pass

def nodes():
    return [{"Alive": False}] + [{"Alive": True} for _ in Path(__file__).parent.glob("joined-*")]
"""

PSUTIL_MODULE = """
import os, socket, types

def net_if_addrs():
    ipv6 = types.SimpleNamespace(family=socket.AF_INET6, address="::1")
    ipv4 = types.SimpleNamespace(family=socket.AF_INET, address="ib0-of-" + os.environ["ON_HOST"])
    return {"ib0": [ipv6, ipv4], "eth0": [ipv6]}
"""


class Batch:
    """The Slurm script, started among stand-ins."""

    def __init__(self, folder, args, variables):
        self.folder = folder
        (folder / "bin").mkdir(parents=True)
        for name in ["srun", "scontrol", "ray", "multiswag", "python"]:
            (folder / "bin" / name).write_text(STAND_IN)
            (folder / "bin" / name).chmod(0o755)
        (folder / "ray.py").write_text(RAY_MODULE)
        (folder / "psutil.py").write_text(PSUTIL_MODULE)
        (folder / "calls").touch()
        environment = {
            "PATH": f"{folder / 'bin'}{os.pathsep}{os.defpath}",
            "PYTHONPATH": str(folder),
            "STAND_INS": str(folder),
            "RAY_TMPDIR": str(folder.parent),
            "SLURM_JOB_ID": "7",
            "SLURM_JOB_NODELIST": ",".join(HOSTS),
            "SLURMD_NODENAME": HOSTS[0],
            "SLURM_CPUS_PER_TASK": "4",
        }
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                ["bash", CLUSTER / "slurm.sbatch", *args],
                env=environment | variables,
                cwd=folder,
                stdout=log,
                stderr=log,
            )

    def finish(self):
        status = self.process.wait(timeout=30)
        assert self.processes() == []
        return status

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("STAND_INS") == str(self.folder):
                    found.append(process)
        return found

    def calls(self, name=None):
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if name in (None, call["name"])]

    def requeues(self):
        return [call["args"] for call in self.calls("scontrol") if "requeue" in call["args"]]

    def wait_for(self, condition):
        until(condition, self.log, 30)

    def head_options(self):
        (head,) = [call for call in self.calls("ray") if "--head" in call["args"]]
        return dict(arg.split("=", 1) for arg in head["args"] if "=" in arg)

    def log(self):
        return (self.folder / "log").read_text()


@pytest.fixture
def sbatch(tmp_path):
    batches = []

    def start(args=("run", "demo"), **variables):
        batches.append(Batch(tmp_path / str(len(batches)), args, variables))
        return batches[-1]

    yield start
    for batch in batches:
        for process in batch.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        batch.process.wait()


@pytest.mark.parametrize(("hosts", "head"), [(HOSTS, "node1"), (HOSTS, "node2"), (["a"], "a")])
def test_slurm_starts_one_node_a_host_and_waits_for_all(sbatch, hosts, head):
    batch = sbatch(SLURM_JOB_NODELIST=",".join(hosts), SLURMD_NODENAME=head, LATE=hosts[-1])
    assert batch.finish() == 0
    assert sorted(call["host"] for call in batch.calls("ray")) == hosts
    for call in batch.calls("ray"):
        role = "--head" if call["host"] == head else f"--address={ADDRESS}"
        assert call["args"][:2] == ["start", role]
        assert {"--block", "--num-cpus=4"} <= set(call["args"])
    assert [call["joined"] for call in batch.calls("multiswag")] == [len(hosts)]


def test_slurm_gives_each_node_its_own_address_and_only_the_jobs_gpus(sbatch):
    batch = sbatch(MULTISWAG_INTERFACE="ib0", SLURM_GPUS_ON_NODE="2")
    assert batch.finish() == 0
    found = {call["host"]: call["args"][-2:] for call in batch.calls("ray")}
    assert found == {host: ["--num-gpus=2", f"--node-ip-address=ib0-of-{host}"] for host in HOSTS}


def test_slurm_passes_on_the_arguments_and_the_status(sbatch):
    args = ["run", "my  experiment.toml", "--out", "*", "--set", 'model.name="$HOME"', ""]
    batch = sbatch(args, STATUS="3")
    assert batch.finish() == 3
    assert batch.requeues() == []
    assert [call["args"] for call in batch.calls("multiswag")] == [[*args, "--address", ADDRESS]]


def test_slurm_shares_a_fresh_token_and_shows_it_nowhere(sbatch):
    tokens = {"inherited"}
    for batch in [sbatch(RAY_AUTH_TOKEN="inherited") for _ in range(2)]:
        assert batch.finish() == 0
        (token,) = {call["token"] for call in batch.calls("ray") + batch.calls("multiswag")}
        assert len(token) == 64
        assert token not in repr([call["args"] for call in batch.calls()]) + batch.log()
        tokens.add(token)
    assert len(tokens) == 3


def test_slurm_jobs_on_one_node_share_no_port_or_folder(sbatch):
    batches = [sbatch(), sbatch()]
    assert [batch.finish() for batch in batches] == [0, 0]
    first, second = (batch.head_options() for batch in batches)
    assert first["--temp-dir"] != second["--temp-dir"]
    assert 1024 <= int(first["--ray-client-server-port"]) != 10001
    fixed_by_default = ["port", "min-worker-port", "max-worker-port", "dashboard-agent-listen-port"]
    assert {first[f"--{name}"] for name in fixed_by_default} == {"0"}
    assert first["--include-dashboard"] == "false"


@pytest.mark.parametrize(
    ("variables", "mebibytes"),
    [
        ({"SLURM_MEM_PER_NODE": "1000"}, 1000),
        ({"SLURM_MEM_PER_CPU": "500"}, 2000),
        ({"SLURM_MEM_PER_NODE": "0"}, 0),
    ],
)
def test_slurm_tells_ray_the_jobs_memory(sbatch, variables, mebibytes):
    batch = sbatch(**variables)
    assert batch.finish() == 0
    sizes = [int(size) for key, size in batch.head_options().items() if key.endswith("memory")]
    assert sum(sizes) == mebibytes * 2**20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": []}, "give multiswag's arguments"),
        ({"SLURMD_NODENAME": ""}, "submit the script with sbatch"),
        ({"MULTISWAG_REQUEUES": "many"}, "MULTISWAG_REQUEUES is no whole number: many"),
        ({"MULTISWAG_INTERFACE": "eth0"}, "is eth0, but this node has IPv4 only on ['ib0']"),
        ({"BROKEN": "node1"}, "Ray ended on node1"),
        ({"BROKEN": "node3"}, "Ray ended on node3"),
        ({"ABSENT": "node3", "MULTISWAG_JOIN_SECONDS": "2"}, "not all nodes joined within 2 s"),
    ],
)
def test_slurm_says_why_it_did_not_start(sbatch, options, message):
    batch = sbatch(**options)
    assert batch.finish() == 1
    assert message in batch.log()
    assert batch.calls("multiswag") == []


@pytest.mark.parametrize(
    ("number", "status", "requeues"),
    [(signal.SIGTERM, 143, []), (signal.SIGUSR1, 1, [["requeue", "7"]])],
)
def test_slurm_ends_everything_and_requeues_only_at_the_limit(sbatch, number, status, requeues):
    batch = sbatch(UNTIL="never", SLURM_RESTART_COUNT="9")
    batch.wait_for(lambda: batch.calls("multiswag"))
    batch.process.send_signal(number)
    assert batch.finish() == status
    assert batch.requeues() == requeues


def test_slurm_uses_the_rest_of_its_time_after_the_last_requeue(sbatch):
    batch = sbatch(UNTIL="done", SLURM_RESTART_COUNT="10")
    batch.wait_for(lambda: batch.calls("multiswag"))
    batch.process.send_signal(signal.SIGUSR1)
    batch.wait_for(lambda: "allows no more requeues" in batch.log())
    (batch.folder / "done").touch()
    assert batch.finish() == 0
    assert batch.requeues() == []
