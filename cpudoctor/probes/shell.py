"""Which shell the user is in, and which file standard output goes to."""

import contextlib
import os
import stat
import sys

from cpudoctor import shells
from cpudoctor.core.machine.host import Host
from cpudoctor.errors import BadInput
from cpudoctor.shells.shell import Shell


def named_shell(name: str) -> Shell:
    shell = shells.for_program(name)
    if shell is None:
        raise BadInput(f"--shell: {name!r} is not one of {', '.join(shells.SHELLS)}")
    return shell


def users_shell(host: Host) -> tuple[Shell, str]:
    """The shell, and why."""
    program = parent_shell(host)
    if shell := shells.for_program(program):
        return shell, f"your shell is {program}"
    default = shells.SHELLS["powershell" if host.system == "windows" else "sh"]
    return default, f"there is no script for {program}"


def parent_shell(host: Host) -> str:
    """The program's name. $SHELL is a last resort: it names the login shell, even under pwsh."""
    import shellingham

    with contextlib.suppress(Exception):
        return str(shellingham.detect_shell()[0])
    if host.system == "windows":
        if "MSYSTEM" in host.environ:
            return "bash"
        # cmd defines PROMPT for its children, and PowerShell does not.
        return "cmd" if "PROMPT" in host.environ else "powershell"
    return os.path.basename(host.environ.get("SHELL", "sh"))


def redirected_to(host: Host) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        if not stat.S_ISREG(os.fstat(1).st_mode):
            return None
        if host.win32:
            return host.win32.file_name(1)
        if sys.platform == "darwin":
            import fcntl

            return os.fsdecode(fcntl.fcntl(1, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        return os.readlink("/proc/self/fd/1")
    return None
