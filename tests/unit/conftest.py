"""A unit test starts no child process and uses no torch."""

import sys

import pytest

STARTS = {"subprocess.Popen", "os.system", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn"}
_offences = []


def _note(event, arguments):
    if event in STARTS or (event == "import" and arguments[0] == "torch"):
        _offences.append((event, *arguments[:2]))


# Noted and not raised, since the doctor swallows the errors of its probes.
sys.addaudithook(_note)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    _offences.clear()
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    result = yield
    assert not _offences, "this test belongs in tests/process or tests/torch"
    return result


@pytest.fixture
def torch():
    """An import of torch goes unseen once another folder's tests have loaded it."""
    pytest.fail("this test belongs in tests/torch")
