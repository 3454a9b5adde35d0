"""Sorts vendor libraries and optional packages into absent, installed, loaded and broken."""

import os

from cpudoctor.core.machine.host import Host
from cpudoctor.core.plan.allocator import find_libraries
from cpudoctor.core.variables.vendors import NATIVE, PACKAGES, Native, native_library
from cpudoctor.model.snapshot import Library, Torch
from cpudoctor.probes.child import Outcome

# torch's name for its BLAS, where that differs from ours.
_BLAS = {"open": "openblas"}


def read_libraries(
    host: Host, arch: str | None, torch: Torch, outcome: Outcome
) -> dict[str, Library]:
    prefix = outcome.facts.get("python", {}).get("prefix")
    installed = find_libraries(host, arch, prefix)
    if host.live:
        # conda's libgomp and libiomp5 are only links to LLVM's libomp.
        real = {name: native_library(os.path.realpath(path)) for name, path in installed.items()}
        aliases = {name for name, native in real.items() if native and native.name != name}
        installed = {name: path for name, path in installed.items() if name not in aliases}
    return {
        **{row.name: _native(host, row, installed.get(row.name), torch, outcome) for row in NATIVE},
        **{name: _package(name, torch, outcome) for name in PACKAGES},
    }


def _native(
    host: Host, native: Native, installed: str | None, torch: Torch, outcome: Outcome
) -> Library:
    facts, name = outcome.facts, native.name
    versions = {pool["library"]: pool["version"] for pool in facts.get("pools", ())}
    version = {**versions, **facts.get("versions", {})}.get(name)
    paths = tuple(p for p in facts.get("libraries") or () if native_library(p) == native)
    linked_in = {"mkl": torch.mkl, "onednn": torch.onednn}.get(name)
    if paths or linked_in or _BLAS.get(torch.blas or "", torch.blas) == name:
        return Library("loaded", version, paths)
    if installed and installed not in torch.failed_preloads:
        return Library("installed", paths=(installed,))
    refused = [p for p in torch.failed_preloads if native_library(p) == native and host.exists(p)]
    if refused:
        return Library("broken", paths=tuple(refused), error="the loader cannot preload it")
    if native.kind == "allocator":
        # torch for Windows may have mimalloc linked in, and does not say.
        certain = host.live and not (host.system == "windows" and name == "mimalloc")
    else:
        certain = torch.state == "ok" and facts.get("libraries") is not None
    return Library("absent" if certain else "unknown")


def _package(name: str, torch: Torch, outcome: Outcome) -> Library:
    facts = outcome.facts
    if "packages" not in facts:
        return Library("unknown")
    if name not in facts["packages"]:
        return Library("absent")
    version, error = facts["packages"][name], facts.get(name)
    if torch.state == "failed" and any(name in line for line in torch.errors):
        error = torch.errors[-1]
    elif outcome.stage == f"package {name}" and name not in facts:
        error = f"its import {outcome.ending}"
    if error:
        # Such packages often print the reason and then exit.
        said = outcome.output.get(f"package {name}", "").strip().splitlines()
        if said and error.startswith(("SystemExit", "its import exited")):
            error += f": {said[-1][:300]}"
        return Library("broken", version, error=error)
    return Library("loaded" if name in facts.get("imported", ()) else "installed", version)
