"""The roofline's pictures. matplotlib starts a child to list the fonts."""

import importlib.util
from xml.etree import ElementTree

GIVEN = ("roofline", "--peak-tflops", 0.2, "--bandwidth-gbps", 20)


def test_roofline_pictures(cli, tmp_path):
    text = cli(*GIVEN, "--plot", "roof.svg").out
    assert "a MatMul" in text and text.isascii()
    points = ElementTree.parse(tmp_path / "roof.svg").findall(".//{*}circle/{*}title")
    assert len(points) == 9 and points[0].text.startswith("MatMul")
    assert cli(*GIVEN, "--plot", "roof.gif").refused(".svg or .png")
    assert cli(*GIVEN, "--plot", "no/roof.svg").refused("cannot write")
    result = cli(*GIVEN, "--plot", "roof.png")
    if importlib.util.find_spec("matplotlib"):
        assert (tmp_path / "roof.png").read_bytes().startswith(b"\x89PNG")
    else:
        assert result.refused("pip install matplotlib", 1)
