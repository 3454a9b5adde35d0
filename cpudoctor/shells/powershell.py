import re

from cpudoctor.shells.shell import Shell, split_marks

_MARKS = {"$HOME": "$HOME", "$USER": "[Environment]::UserName"}


class PowerShell(Shell):
    name = "powershell"
    programs = ("pwsh",)
    extensions = (".ps1",)
    # The default execution policy on Windows blocks script files, but not this.
    load_file = "Get-Content -Raw {} | Invoke-Expression"
    load_command = "{} | Out-String | Invoke-Expression"

    def quote(self, value: str) -> str:
        """ASCII only: Windows PowerShell reads scripts as ANSI, and curly quotes end a string."""
        parts = []
        for index, part in enumerate(re.split(r"([^ -~])", value)):
            if index % 2:
                units = part.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
                parts += [f"[char]0x{unit}" for unit in units]
            elif part or index == 0:
                parts.append("'" + part.replace("'", "''") + "'")
        return _sum(parts)

    def expand(self, value: str) -> str:
        parts = enumerate(split_marks(value))
        return _sum([_MARKS[p] if n % 2 else self.quote(p) for n, p in parts if p or n == 0])

    def word(self, text: str) -> str:
        return (
            text if re.fullmatch(r"[A-Za-z/][\w./:=+-]*|-[\w-]+", text, re.A) else self.expand(text)
        )

    def command(self, *words: str) -> str:
        line = super().command(*words)
        return line if line.startswith(words[0]) else f"& {line}"

    def assign(self, name: str, quoted: str) -> str:
        return f"$env:{name} = {quoted}"

    def unset(self, name: str) -> str:
        return f"Remove-Item Env:{name} -ErrorAction Ignore"


def _sum(parts: list[str]) -> str:
    return parts[0] if len(parts) == 1 else "(" + " + ".join(parts) + ")"
