"""The pytest plugin, in a real pytest run."""

import pytest

from ..helpers.subprocesses import run_python

pytest_plugins = ["pytester"]

PRELUDE = """
import pytest, trio, trio_otp as otp
pytestmark = pytest.mark.trio
stopped = []

class Server(otp.GenServer):
    def handle_cast(self, request):
        raise LookupError("cast failed")

    def terminate(self, reason):
        stopped.append(reason)
"""


def run_tests(pytester, tests, *options):
    pytester.makepyfile(PRELUDE + tests)
    return pytester.runpytest_subprocess("-W", "error", *options, timeout=120)


def test_fixture_stops_its_children_on_pass_and_failure(pytester):
    tests = """
async def test_passes(supervisor):
    await supervisor.start_child(Server)
    supervisor.start_soon(trio.sleep_forever)

async def test_fails(supervisor):
    await supervisor.start_child(Server)
    supervisor.start_soon(trio.sleep_forever)
    assert False

async def test_stops_it_itself(supervisor):
    await supervisor.start_child(Server)
    await supervisor.stop()

async def test_leaves_a_task_that_never_blocks(supervisor, autojump_clock):
    async def spin():
        while True:
            await trio.lowlevel.checkpoint()
    supervisor.start_soon(spin)

async def test_all_were_stopped():
    assert stopped == [otp.SHUTDOWN] * 3
"""
    result = run_tests(pytester, tests)
    result.assert_outcomes(passed=4, failed=1)
    result.stdout.fnmatch_lines(["FAILED *test_fails*"])


@pytest.mark.parametrize("ending", ["pass", "await trio.sleep_forever()"])
def test_fixture_fails_the_test_with_the_child_traceback(pytester, ending):
    tests = f"""
async def test_casts(supervisor):
    otp.cast(await supervisor.start_child(Server), "anything")
    {ending}
"""
    result = run_tests(pytester, tests, "--show-capture=no")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ['*raise LookupError("cast failed")', "*UnexpectedCrash: root/Server crashed: LookupError*"]
    )


def test_fixture_supports_other_fixtures_and_unsupervised_starts(pytester):
    tests = """
@pytest.fixture
async def server(supervisor):
    return await supervisor.start_child(Server)

async def test_both(server):
    assert server.pid.path == "root/Server"
    assert (await otp.start(Server, name="unsupervised")).pid.path == "unsupervised"

async def test_all_were_stopped():
    assert stopped == [otp.SHUTDOWN] * 2
"""
    run_tests(pytester, tests).assert_outcomes(passed=2)


def test_plugin_does_not_affect_tests_without_the_fixture(pytester):
    tests = """
async def test_a_crash_with_no_fixture():
    async with otp.open_supervisor() as sup:
        ref = await sup.start_child(Server)
        otp.cast(ref, "anything")
        assert isinstance(await ref.pid.wait(), LookupError)
"""
    run_tests(pytester, tests).assert_outcomes(passed=1)


def test_plugin_loads_without_pytest_trio_and_can_be_overridden(pytester):
    pytester.makepyfile("""
        import sys, pytest

        @pytest.fixture
        def supervisor():
            return "overridden"

        def test_it(supervisor):
            assert supervisor == "overridden"
            assert "trio_otp.testing.plugin" in sys.modules
            assert "pytest_trio" not in sys.modules
    """)
    pytester.runpytest_subprocess("-p", "no:trio", "-W", "error").assert_outcomes(passed=1)


def test_testing_package_imports_without_pytest():
    check = "import sys; sys.modules['pytest'] = None; import trio_otp.testing"
    assert run_python("-c", check) == (0, [], "")
