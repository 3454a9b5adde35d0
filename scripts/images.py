"""Builds and runs the images in containers/, with the first engine that works.

ENGINE names docker, podman or buildah. BASE_IMAGE and TORCH_VERSION become build arguments.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

REPO = Path(__file__).resolve().parent.parent
ENGINES = ("docker", "podman", "buildah")
DOCKERFILES = {
    "cpudoctor": "Dockerfile",
    "cpudoctor-cpu": "cpu.Dockerfile",
    "cpudoctor-test": "test.Dockerfile",
}
# pip's settings that name a local path, and where a build sees them.
PIP_PATHS = {"PIP_FIND_LINKS": "/run/wheels", "PIP_CERT": "/run/pip-ca.crt"}


def output(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=REPO)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else done.stdout.strip()


def find_engine() -> str:
    named = os.environ.get("ENGINE")
    if named and named not in ENGINES:
        sys.exit(f"error: ENGINE={named} is not one of {', '.join(ENGINES)}")
    candidates = [named] if named else ENGINES
    for engine in candidates:
        # docker's client is often there without its daemon.
        if shutil.which(engine) and output(engine, "info") is not None:
            return engine
    sys.exit(f"error: no container engine works; tried {', '.join(candidates)}")


def build(engine: str, image: str) -> int:
    version = re.findall(r'__version__ = "(.+)"', (REPO / "cpudoctor/__init__.py").read_text())[0]
    arguments = {"BASE_IMAGE": os.environ.get("BASE_IMAGE")}
    if image == "cpudoctor":
        arguments["TORCH_VERSION"] = os.environ.get("TORCH_VERSION")
        arguments.update(VERSION=version, REVISION=output("git", "rev-parse", "HEAD"))
    options = []
    if image == "cpudoctor-cpu":
        arguments = {}  # its base is the doctor image
    elif engine != "docker":  # whose builds cannot mount a folder
        for name, inside in PIP_PATHS.items():
            if os.path.exists(path := os.environ.get(name, "")):
                options += ["--volume", f"{os.path.abspath(path)}:{inside}:ro"]
                arguments[name] = inside
    options += [f"--build-arg={name}={value}" for name, value in arguments.items() if value]
    verb = "bud" if engine == "buildah" else "build"
    file = f"containers/{DOCKERFILES[image]}"
    return subprocess.call([engine, verb, *options, "--file", file, "--tag", image, "."], cwd=REPO)


def run(engine: str, image: str, words: list[str]) -> int:
    if engine != "buildah":
        return subprocess.call([engine, "run", "--rm", "--network=none", image, *words])
    container = output("buildah", "from", "--pull=never", image)
    if container is None:
        sys.exit(f"error: the image {image} is not built")
    try:
        # `buildah run` takes the image's user and variables, but not its entry point.
        config = json.loads(output("buildah", "inspect", container) or "")["OCIv1"]["config"]
        command = [*config["Entrypoint"], *(words or config["Cmd"])]
        return subprocess.call(["buildah", "run", container, "--", *command])
    finally:
        output("buildah", "rm", container)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("build", "run"))
    parser.add_argument("image", choices=DOCKERFILES)
    parser.add_argument("words", nargs=argparse.REMAINDER, help="arguments of the entry point")
    given = parser.parse_args()
    # It needs no OCI runtime, so buildah also works inside another container.
    os.environ.setdefault("BUILDAH_ISOLATION", "chroot")
    if given.action == "build":
        return build(find_engine(), given.image)
    return run(find_engine(), given.image, given.words)


if __name__ == "__main__":
    sys.exit(main())
