"""Imports torch and tells what it finds, a stage at a time, so that a crash loses little."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import platform
import re
import sys
import traceback
import warnings
from typing import Any, Callable

from ...core.variables.vendors import PACKAGES
from .. import loaded
from ..say import chain, describe
from . import hook_probe

Send = Callable[..., None]


def main(request: dict[str, Any], send: Send) -> None:
    if request.get("emulator"):
        again = json.dumps({**request, "emulator": None, "modules_at_start": None})
        command = [*request["emulator"], sys.executable, *sys.argv[:2], again]
        os.execv(command[0], command)
    send(
        python={
            "version": platform.python_version(),
            "arch": _arch(),
            "prefix": sys.prefix,
            "has_pip": bool(_origin("pip")),
        },
        packages={name: _version(PACKAGES[name]) for name in PACKAGES if _origin(name)},
    )
    send(failed_preloads=loaded.failed_preloads(), libraries=loaded.known())
    send(hook=hook_probe.facts())
    origin = _origin("torch")
    if origin is None:
        send(missing=True)
        return
    send(stage="import", path=origin, version=_version("torch"))
    try:
        torch: Any = importlib.import_module("torch")
        send(stage="inspect")
        if not hasattr(torch, "get_num_threads"):
            send(impostor=True)
            return
        send(shadows=_shadows(request["folder"], request["modules_at_start"]))
        send(**_inspect(torch))
        send(stage="operate")
        _operate(torch)
    except BaseException as error:
        frames = [f for f in traceback.extract_tb(chain(error)[-1].__traceback__) if f.lineno]
        places = [f"{f.filename}:{f.lineno}" for f in frames if not f.filename.startswith("<")]
        send(errors=describe(error), place=places[-1] if places else None)
        return
    send(libraries=loaded.known(), worked=True)
    send(pools=_pools(request["threadpoolctl"]))
    send(imported=[name for name in PACKAGES if name in sys.modules])
    if request["packages"]:
        for name in filter(_origin, PACKAGES):
            _try_package(name, send)


def _arch() -> str:
    # On Windows, platform.machine() names the hardware even when this Python is emulated.
    built_for = re.search(r"\((AMD64|ARM64)\)", sys.version)
    return built_for[1] if built_for else platform.machine()


def _origin(module: str) -> str | None:
    """None also for a bare folder of that name, which imports as an empty namespace."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec and spec.origin != "namespace" else None


def _version(distribution: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except Exception:
        return None


def _shadows(folder: str | None, at_start: set[str]) -> list[str]:
    """Files that would be imported in place of a module that torch has just loaded."""
    found = []
    for name, module in list(sys.modules.items()) if folder else ():
        if name in at_start or not name.isidentifier() or name == "cpudoctor":
            continue
        origin = getattr(getattr(module, "__spec__", None), "origin", None)
        if folder and origin and origin not in ("built-in", "frozen"):
            for relative in (f"{name}.py", os.path.join(name, "__init__.py")):
                path = os.path.join(folder, relative)
                if os.path.isfile(path) and os.path.realpath(path) != os.path.realpath(origin):
                    found.append(path)
    return sorted(found)


def _inspect(torch: Any) -> dict[str, Any]:
    config = torch.__config__.show()

    def setting(pattern: str) -> str | None:
        match = re.search(pattern, config)
        return match[1].strip() if match else None

    capabilities: Any = getattr(getattr(torch, "cpu", None), "get_capabilities", dict)()
    hip, cuda = getattr(torch.version, "hip", None), torch.version.cuda
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        gpu = bool(hip or cuda) and torch.cuda.is_available()
    threads = torch.get_num_threads()
    return {
        "version": str(torch.__version__),
        # Unlike get_cpu_capability(), this line is there in torch 2.0 too.
        "capability": setting(r"CPU capability usage: (.+)"),
        "flags": [name for name, value in capabilities.items() if value is True],
        "threads": threads,
        "interop_threads": torch.get_num_interop_threads(),
        "cpus_after_import": loaded.allowed_cpus(),
        "blas": setting(r"BLAS_INFO=(\w+)"),
        "mkl": torch.backends.mkl.is_available(),
        "onednn": torch.backends.mkldnn.is_available(),
        "openmp": torch.backends.openmp.is_available(),
        "versions": {
            "mkl": setting(r"Math Kernel Library Version ([\d.]*\d)"),
            "onednn": setting(r"(?:MKL-DNN|oneDNN) v([\d.]*\d)"),
        },
        "gpu_build": f"ROCm {hip}" if hip else cuda and f"CUDA {cuda}",
        "gpu": gpu,
    }


def _operate(torch: Any) -> None:
    """One small kernel each from ATen, BLAS and oneDNN: an illegal instruction shows only here."""
    if not 0 < torch.get_num_threads() <= 2:
        torch.set_num_threads(2)  # the variables may ask for more than the machine can start
    square = torch.ones(32, 32)
    (square + square).softmax(0).mm(square).sum().item()
    torch.nn.functional.conv2d(torch.ones(2, 8, 8, 8), torch.ones(8, 8, 3, 3))


def _pools(source: str | None) -> list[dict[str, Any]]:
    """The BLAS pools beside torch's own, through the doctor's copy of threadpoolctl."""
    before = dict(os.environ)
    try:
        spec: Any = importlib.util.spec_from_file_location("_threadpoolctl", source)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pools = module.threadpool_info()
    except Exception:
        return []
    finally:
        # It sets KMP_DUPLICATE_LIB_OK, which would hide a clash in the packages tried next.
        for name in set(os.environ) - set(before):
            del os.environ[name]
    return [
        {"library": p["internal_api"], "threads": p["num_threads"], "version": p["version"]}
        for p in pools
        if p["user_api"] == "blas" and p["internal_api"] != "mkl"
    ]


def _try_package(name: str, send: Send) -> None:
    send(stage="package " + name)
    try:
        module = importlib.import_module(name)
        # bitsandbytes imports without its native library, and fails only on use.
        stand_in = getattr(getattr(module, "cextension", None), "lib", None)
        if hasattr(type(stand_in), "_format_lib_error_message"):
            raise ImportError(stand_in.error_msg)  # type: ignore[union-attr]
        send(**{name: None})
    except BaseException as error:
        send(**{name: describe(error)[-1]})
