"""Drives real shells."""

import random
import subprocess
import sys

import rigs

# Program: the dialect that it reads, its arguments, and how it loads a file.
SHELLS = {
    "bash": ("sh", ["-c"], ". {}"),
    "dash": ("sh", ["-c"], ". {}"),
    "zsh": ("sh", ["-f", "-c"], ". {}"),
    "fish": ("fish", ["--no-config", "-c"], "source {}"),
    "tcsh": ("csh", ["-f", "-c"], "source {}"),
    "pwsh": ("powershell", ["-NoProfile", "-Command"], ". {}"),
}
DOCTOR = f"{sys.executable} -m cpudoctor"
PIECES = [
    *"'\"`$\\!#%&|;<>(){}[]*?~^=:,@ \t\n\r-a",
    "\u2018",
    "\u2019",
    "\u201b",
    "\u4e2d",
    "\U0001f600",
]
PIECES += ["$(touch hacked)", "`touch hacked`", "$HOME", "%PATH%", "!!", "\\\n", ":=ls"]
PRINT_ENV = "import json, os; print(json.dumps(dict(os.environ)))"


def nasty_values(number, pieces=PIECES):
    rng = random.Random(3)
    values = [*pieces, *("".join(rng.choices(pieces, k=rng.randint(2, 7))) for _ in range(number))]
    return {f"V{index}": value for index, value in enumerate(values)}


def run(program, *lines, env=None, under=()):
    # The last command keeps zsh and bash from replacing themselves with the one before it.
    script = "; ".join([*lines, "true"])
    command = [*under, rigs.program(program), *SHELLS[program][1], script]
    done = subprocess.run(command, env=env, capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done


def load(program, path):
    return SHELLS[program][2].format(path)
