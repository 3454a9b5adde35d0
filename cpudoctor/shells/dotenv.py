import re

from cpudoctor.shells.sh import Sh
from cpudoctor.shells.shell import PLAIN, Shell, Unquotable


class Dotenv(Shell):
    name = "dotenv"
    extensions = (".env",)
    load_file = "docker run --env-file {} ..."

    def quote(self, value: str) -> str:
        """Bare where possible, since `docker run --env-file` takes quotes as part of the value."""
        if not value or PLAIN.fullmatch(value):
            return value
        if re.search(r"['\\\r\n]|\$\{", value):
            raise Unquotable("', \\, ${ or a line end: its readers disagree on those")
        return f"'{value}'"

    def word(self, text: str) -> str:
        return Sh().word(text)

    def assign(self, name: str, quoted: str) -> str:
        return f"{name}={quoted}"

    def unset(self, name: str) -> str:
        return f"# This format cannot unset {name}: leave it out wherever else it is set."
