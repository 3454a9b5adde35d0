import re

from cpudoctor.shells.shell import PLAIN, Shell, Unquotable


class Cmd(Shell):
    name = "cmd"
    extensions = (".bat", ".cmd")
    load_file = "call {}"
    # With @ on each line: `echo off` would outlast a script that another one calls.
    comment = "@rem"
    newline = "\r\n"
    separator = " & "

    def quote(self, value: str) -> str:
        """The part of `set "NAME=..."` after the equals sign, as a batch file needs it."""
        if re.search(r"[^ -~]", value):
            raise Unquotable("a line end, or a character that depends on the code page")
        # Every quote in the value ends or restarts the quoting.
        parts = value.replace("%", "%%").split('"')
        parts[1::2] = [re.sub(r"[&|<>()^]", r"^\g<0>", part) for part in parts[1::2]]
        return '"'.join(parts)

    def expand(self, value: str) -> str:
        return value.replace("$HOME", "%USERPROFILE%").replace("$USER", "%USERNAME%")

    def word(self, text: str) -> str:
        return text if PLAIN.fullmatch(text) else f'"{self.expand(text)}"'

    def assign(self, name: str, quoted: str) -> str:
        return f'@set "{name}={quoted}"'

    def unset(self, name: str) -> str:
        return self.assign(name, "")
