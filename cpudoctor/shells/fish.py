from cpudoctor.shells.shell import PLAIN, Shell


class Fish(Shell):
    name = "fish"
    extensions = (".fish",)
    user = "(id -un)"
    load_file = "source {}"
    load_command = "{} | source"

    def quote(self, value: str) -> str:
        if PLAIN.fullmatch(value):
            return value
        return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"

    def assign(self, name: str, quoted: str) -> str:
        return f"set -gx {name} {quoted}"

    def unset(self, name: str) -> str:
        # Without -g this would erase a universal variable for good. It fails if there is none.
        return f"set -eg {name}; or true"
