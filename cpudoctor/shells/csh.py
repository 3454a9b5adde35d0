import re

from cpudoctor.shells.shell import PLAIN, Shell


class Csh(Shell):
    name = "csh"
    programs = ("tcsh",)
    extensions = (".csh", ".tcsh")
    # No load_command: backquotes join the lines, and the first comment would swallow the rest.
    load_file = "source {}"

    def quote(self, value: str) -> str:
        if PLAIN.fullmatch(value):
            return value
        # History substitution and line ends are seen even inside quotes, and a backslash is too
        # when backslash_quote is set.
        escaped = re.sub(r"['!\\]", lambda match: f"'\\{match[0]}'", value)
        return "'" + escaped.replace("\n", "\\\n") + "'"

    def assign(self, name: str, quoted: str) -> str:
        return f"setenv {name} {quoted}"

    def unset(self, name: str) -> str:
        return f"unsetenv {name}"
