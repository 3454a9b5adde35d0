"""The profile's HTML page in a real browser."""

from browser import chromium
from profiles import profile

from cpudoctor.profiling import page as profile_page
from cpudoctor.profiling import text as profile_text
from cpudoctor.profiling.findings import advise


def test_the_page_in_chromium(torch, tmp_path):
    import torch

    name = "\"'></td></title></svg></script><img src=x onerror=alert(1)>\x1b[31m\u4e2d"
    model, x = torch.nn.Sequential(), torch.ones(256, 512)
    model.add_module(name, torch.nn.Linear(512, 512))
    model.add_module("last", torch.nn.GELU())
    result = profile(lambda: [model(x) for _ in range(3)])
    assert "\x1b" not in profile_text.render(result, advise(result), colour=False)
    file = tmp_path / "page.html"
    file.write_text(profile_page.render(result, advise(result)), encoding="utf-8")
    with chromium(tmp_path / "browser") as page:
        page.open(file)
        assert page.ask("document.querySelectorAll('img').length") == 0
        assert "<img src=x onerror=alert(1)>" in page.ask(
            "document.querySelector('#modules').innerText"
        )
        rank = next(n for n, row in enumerate(result.ops) if row.name == "addmm")
        page.point_at(f'circle[data-row="{rank}"]')
        assert "addmm 512, 256x512, 512x512" in page.ask("tip.hidden || tip.innerText")
        flops = "[...document.querySelectorAll('#operators td:nth-child(8)')].map(c => +c.dataset.value)"
        for descending in (True, False):
            page.point_at("#operators th:nth-child(8)", click=True)
            values = page.ask(flops)
            assert values == sorted(values, reverse=descending) and len(set(values)) > 2
        assert len(page.heard("Network.requestWillBeSent")) == 1
        assert page.heard("Runtime.exceptionThrown") == page.heard("Log.entryAdded") == []
