from cpudoctor.shells.shell import PLAIN, Shell


class Sh(Shell):
    name = "sh"
    programs = ("bash", "dash", "zsh", "ksh", "mksh", "ash")
    extensions = (".sh", ".bash", ".zsh", ".ksh", ".envrc")
    user = '"$(id -un)"'
    load_file = ". {}"
    load_command = 'eval "$({})"'

    def quote(self, value: str) -> str:
        # zsh expands an = that follows a colon.
        if PLAIN.fullmatch(value) and ":=" not in value:
            return value
        return "'" + value.replace("'", "'\\''") + "'"

    def assign(self, name: str, quoted: str) -> str:
        return f"export {name}={quoted}"

    def unset(self, name: str) -> str:
        return f"unset {name}"
