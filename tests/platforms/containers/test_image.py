"""The doctor image that CPUDOCTOR_IMAGE names, started through its own entry point.

chroot stands in for Docker's engine, since `buildah run` has no read-only root. The limits are
real: a cgroup, a tmpfs, a network namespace and a read-only mount.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
import rigs
from results import Result

import cpudoctor

# Arguments: the container's root, the size of /dev/shm, the user, and then the command.
SANDBOX = """
set -e
root=$1 size=$2 user=$3
shift 3
mount --bind -o ro "$root" "$root"
for folder in proc sys dev; do mount --rbind "/$folder" "$root/$folder"; done
mount -t tmpfs -o "size=$size,mode=1777" shm "$root/dev/shm"
exec chroot --userspec="$user" "$root" "$@"
"""


def buildah(*words):
    return subprocess.check_output([rigs.program("buildah"), *words], text=True).strip()


@pytest.fixture
def image():
    rigs.once()
    return os.environ.get("CPUDOCTOR_IMAGE") or rigs.missing("CPUDOCTOR_IMAGE")


@pytest.fixture
def config(image):
    return json.loads(buildah("inspect", "--type=image", image))["OCIv1"]["config"]


@pytest.fixture
def start(image, config):
    """Like `docker run --network none --read-only`."""
    container = buildah("from", "--pull=never", image)

    def run(*words, user=config["User"], env=(), shm="1g", under=(), entry=config["Entrypoint"]):
        command = [*under, "unshare", "--mount", "--net", "sh", "-c", SANDBOX, "sh"]
        command += [root, str(shm), user, "env", "-i", "-C", config["WorkingDir"]]
        command += [*config["Env"], *env, *entry, *(words or config["Cmd"])]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert "Traceback" not in done.stderr, done.stderr
        return Result(done.returncode, done.stdout, done.stderr)

    try:
        root = buildah("mount", container)
        Path(root, ".dockerenv").touch()
        yield run
    finally:
        buildah("rm", container)


def test_labels_and_size(image, config):
    assert config["Labels"]["org.opencontainers.image.version"] == cpudoctor.__version__
    number, unit = buildah("images", "--format={{.Size}}", image).split()
    assert float(number) * {"MB": 1e6, "GB": 1e9}[unit] < 1.2e9


def test_it_checks_by_default_as_its_own_user(start):
    probe = start("-c", "id -un; id -u; touch /tmp/file", entry=["sh"])
    assert probe.out.split() == ["doctor", "10001"] and "Read-only file system" in probe.err
    result = start()
    assert (result.status, result.err) == (0, "")
    assert "+cpu imports and runs" in result.out and "installed: tcmalloc" in result.out


def test_other_commands_work_for_any_user(start):
    stranger = "54321:54321"
    roofline = start("roofline", "--peak-tflops", "0.6", "--json", user=stranger).json
    assert (roofline["peak_flops"], roofline["bandwidth_source"]) == (0.6e12, "measured")
    code = (
        "import torch; print(torch.get_num_threads(), 'tcmalloc' in open('/proc/self/maps').read())"
    )
    plan = ["--threads", "1", "--allocator", "tcmalloc"]
    result = start("run", *plan, "--", "python", "-c", code, user=stranger)
    assert (result.status, result.out) == (0, "1 True\n"), result.err


@pytest.mark.parametrize(
    ("name", "shown"),
    [("quota", {"threads.over-quota"}), ("quota-fixed", set()), ("small-shm", {"memory.shm"})],
)
def test_the_compose_services_show_what_they_promise(start, two_cpus, one_cpu_quota, name, shown):
    command = [
        rigs.program("docker-compose"),
        "--file",
        "containers/compose.yaml",
        "config",
        "--format=json",
    ]
    service = json.loads(subprocess.check_output(command, cwd=rigs.REPO))["services"][name]
    result = start(
        "check",
        "--json",
        env=[f"{key}={value}" for key, value in service.get("environment", {}).items()],
        shm=service["shm_size"],
        under=[*{1: one_cpu_quota, None: []}[service.get("cpus")], *two_cpus],
    )
    # A Kubernetes log mixes both streams, and must still be JSON.
    assert (result.alarms - {"memory.paging", "memory.oom-kills"}, result.err) == (shown, "")
    if name == "small-shm":
        assert result.finding("memory.shm")["fix"].endswith("docker run --shm-size 2g")
