"""`emit-env --output`."""

import stat


def test_output_keeps_permissions_and_links(cli, write, tmp_path):
    target = write("real.sh", "old")
    target.chmod(0o750)
    (tmp_path / "env.sh").symlink_to(target)
    assert cli("emit-env", "--output", "env.sh").out == ""
    assert "OMP_NUM_THREADS" in target.read_text()
    assert stat.S_IMODE(target.stat().st_mode) == 0o750
