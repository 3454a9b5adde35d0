"""The dotenv dialect, read back by python-dotenv."""

from dotenv import dotenv_values
from shells import nasty_values

from cpudoctor import shells as dialects
from cpudoctor.core.plan.planner import Plan
from cpudoctor.errors import BadInput


def test_dotenv_keeps_a_value_or_refuses_it(write):
    kept = 0
    for value in nasty_values(300).values():
        try:
            script = dialects.SHELLS["dotenv"].script(Plan(env={"V": value}, reasons={"V": "why"}))
        except BadInput:
            continue
        kept += 1
        assert dotenv_values(write("a.env", script)) == {"V": value}
    assert kept > 100
