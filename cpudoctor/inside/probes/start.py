"""Runs one module of this folder in a Python that need not have cpudoctor installed.

Usage: python start.py MODULE REQUEST_AS_JSON. Answers are lines of JSON behind MARK.
"""

from __future__ import annotations

import os
import sys

MARK = "\x1ecpudoctor "


def main() -> None:
    if sys.hexversion < 0x03080000:
        sys.exit("cpudoctor needs Python 3.8 or later here")
    at_start = set(sys.modules)
    here = os.path.dirname(os.path.realpath(__file__))
    if sys.path and os.path.realpath(sys.path[0]) == here:
        del sys.path[0]

    import contextlib
    import faulthandler
    import importlib.util
    import json

    # A descriptor of our own, which no import can replace or close by its usual number.
    channel = os.fdopen(os.dup(1), "wb")

    def send(**facts: object) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        channel.write(f"\n{MARK}{json.dumps(facts)}\n".encode("ascii"))
        channel.flush()

    request = json.loads(sys.argv[2])
    if sys.platform != "win32":
        import resource
        import signal

        # The doctor ends this process, unless the doctor has been killed itself.
        signal.alarm(int(request["patience"] * 2) + 10)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # On Windows this also prints exceptions that libraries handle themselves.
        faulthandler.enable()
    faulthandler.dump_traceback_later(request["patience"])

    package_folder, *path = here.rsplit(os.sep, 2)
    # By location: putting the parent folder on the path would expose the doctor's own packages.
    spec = importlib.util.spec_from_file_location(
        "cpudoctor", os.path.join(package_folder, "__init__.py")
    )
    assert spec and spec.loader
    sys.modules["cpudoctor"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    request["modules_at_start"] = at_start
    importlib.import_module(".".join([spec.name, *path, sys.argv[1]])).main(request, send)
    send(stage="done")
    # Tearing torch down takes a while, and a thread that an import started may never end.
    os._exit(0)


if __name__ == "__main__":
    main()
