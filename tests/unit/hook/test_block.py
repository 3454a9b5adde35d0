"""The hook's block within a file of the user's."""

import random
import sys

import pytest

from cpudoctor.hook.block import read_layout


@pytest.fixture
def user_file(tmp_path):
    version = "python{}.{}".format(*sys.version_info)
    return tmp_path / "user" / "lib" / version / "site-packages" / "usercustomize.py"


def test_any_file_comes_back_byte_for_byte(tmp_path):
    rng, path = random.Random(7), tmp_path / "a.py"
    for _ in range(300):
        pieces = rng.choices(
            [b"\n", b"\r\n", b"\r", b"# x", b"#\xc3\xa9", b"\x0c"], k=rng.randrange(6)
        )
        content = rng.choice([b"", b"\xef\xbb\xbf"]) + b"".join(pieces)
        path.write_bytes(content)
        for source in ("x = 1\n", "x = 2\n"):
            path.write_bytes(read_layout(path).with_block(source))
        assert read_layout(path).without_block() == content


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"def (", "does not parse"),
        ("x = 1".encode("utf-16"), "UTF-16"),
        (b"# >>> cpudoctor hook\nmine = 1\n", "do not pair up"),
        (b"# >>> cpudoctor hook (format=2)\n# <<< cpudoctor hook\n", "upgrade cpudoctor"),
        (b"#" * (5 << 20), "limit of 4 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_and_left_alone(cli, tmp_path, content, words):
    user_file = tmp_path / "usercustomize.py"
    user_file.write_bytes(content)
    assert cli("emit-hook", "--output", user_file).refused(words)
    assert user_file.read_bytes() == content
