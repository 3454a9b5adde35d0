"""Plans and fixes in the words of each shell."""

from pathlib import PurePath

from cpudoctor.shells import cmd, csh, dotenv, fish, powershell, sh
from cpudoctor.shells.shell import Shell

SHELLS: dict[str, Shell] = {
    shell.name: shell
    for shell in (
        sh.Sh(),
        fish.Fish(),
        csh.Csh(),
        powershell.PowerShell(),
        cmd.Cmd(),
        dotenv.Dotenv(),
    )
}


def for_program(program: str) -> Shell | None:
    name = program.lower().removesuffix(".exe")
    return next((s for s in SHELLS.values() if name in (s.name, *s.programs)), None)


def for_file(path: str) -> Shell | None:
    name = PurePath(path).name.lower()
    return next((shell for shell in SHELLS.values() if name.endswith(shell.extensions)), None)
