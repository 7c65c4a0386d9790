import textwrap

import pytest
from support import child_environment

PLUGIN = ("-p", "no:asyncuda", "-p", "asyncuda.pytest_plugin")
HEADER = "import numpy as np, pytest, asyncuda\n"


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", child_environment("sim")["PYTHONPATH"])

    def run(tests, *options, device="sim"):
        pytester.makepyfile(HEADER + textwrap.dedent(tests))
        return pytester.runpytest_subprocess(*PLUGIN, f"--asyncuda-device={device}", *options)

    return run


@pytest.mark.parametrize(
    ("mark", "fixture", "options", "count"),
    [
        ("asyncio", "__import__('pytest_asyncio').fixture", ["--asyncio-mode=strict"], 2),
        ("filterwarnings('error')", "pytest.fixture", ["--asyncio-mode=auto"], 2),
        ("anyio", "pytest.fixture", [], 4),  # On asyncio and on trio.
    ],
)
def test_the_fixture_works_under_each_async_plugin(run, mark, fixture, options, count):
    result = run(
        f"""
        pytestmark = pytest.mark.{mark}

        @{fixture}
        async def x(gpu):
            yield await gpu.upload(np.arange(3))
            await gpu.wait()

        async def test_with_an_async_fixture(gpu, x):
            assert list(await gpu.download(x)) == [0, 1, 2]

        async def test_with_the_controls(gpu, sim):
            sim.fail_next("copy")
            with pytest.raises(asyncuda.CudaError):
                await gpu.upload(np.arange(3))
        """,
        *options,
    )
    result.assert_outcomes(passed=count)
    result.stdout.fnmatch_lines(["asyncuda: the gpu fixture is the simulator"])


@pytest.mark.parametrize(
    ("mark", "fixture", "count"),
    [
        ("asyncio", "__import__('pytest_asyncio').fixture(scope='module', loop_scope='module')", 1),
        ("anyio", "pytest.fixture(scope='module')", 2),  # On asyncio and on trio.
    ],
)
def test_a_module_shares_one_device_and_what_is_loaded_on_it(run, mark, fixture, count):
    result = run(
        f"""
        pytestmark = pytest.mark.{mark}
        devices, loads = set(), []

        @{fixture}
        async def model(module_gpu{", anyio_backend" * (mark == "anyio")}):
            loads.append(1)
            weights = await module_gpu.upload(np.arange(3))
            yield weights
            await module_gpu.download(weights)

        async def test_before_it_is_loaded(module_gpu):
            devices.add(module_gpu)
            await module_gpu.upload(np.arange(3))

        async def test_that_leaves_errors_unseen(module_gpu):
            module_gpu.run(lambda: 1 / 0)
            module_gpu.run(lambda: [][0])

        async def test_that_fails_and_leaves_one_too(module_gpu):
            module_gpu.run(lambda: 1 / 0)
            assert False

        @pytest.mark.parametrize("_", range(3))
        async def test_with_the_model(module_gpu, model, _):
            assert list(await module_gpu.download(model)) == [0, 1, 2]
            assert devices == {{module_gpu}} and len(loads) <= {count}
        """
    )
    result.assert_outcomes(passed=4 * count, failed=2 * count)
    result.stdout.fnmatch_lines(["*never saw this error*", "*unseen by the test: IndexError*"])


def test_an_unseen_error_fails_the_test(run):
    result = run(
        """
        @pytest.mark.asyncio
        async def test_it(gpu, sim):
            sim.fail_next("copy")
            gpu.upload(np.arange(3))
        """
    )
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*never saw this error*"])


def test_a_missing_gpu_skips_unless_it_is_required(run):
    tests = """
        @pytest.mark.gpu
        def test_marked(): pass
        def test_fixture(gpu): pass
        def test_simulator(gpu, sim): pass
        """
    result = run(tests, "-o", "markers=gpu_heavy: another marker")
    result.assert_outcomes(passed=2, skipped=1)
    result.stdout.no_fnmatch_line("*its own gpu marker*")
    run(tests, "--require-gpu").assert_outcomes(passed=1, errors=2)
    run(tests, device="99").stderr.fnmatch_lines(["*no GPU 99*"])


@pytest.mark.parametrize("place", ["ini", "conftest.py", "deep/conftest.py"])
def test_a_projects_own_gpu_marker_is_left_alone(run, pytester, place):
    (pytester.mkdir("deep") / "test_own.py").write_text(
        "import pytest\n"
        "gpu, sim = (pytest.fixture(name=name)(lambda: 1) for name in ('gpu', 'sim'))\n"
        "@pytest.mark.gpu\n"
        "def test_its_own_fixtures(gpu, sim): assert gpu == sim == 1\n"
    )
    if place == "ini":
        pytester.makeini("[pytest]\nmarkers = gpu: runs on any accelerator")
    else:
        (pytester.path / place).write_text(
            "def pytest_configure(config): config.addinivalue_line('markers', 'gpu(count)')"
        )
    tests = """
        pytestmark = pytest.mark.gpu
        def test_no_fixture(): pass
        def test_our_device(gpu): pass
        def test_our_simulator(sim): pass
        """
    result = run(tests)
    result.assert_outcomes(passed=2, skipped=2)
    assert result.stdout.str().count("asyncuda: this project has its own gpu marker") == 1


def test_workers_are_spread_over_the_gpus(run, pytester):
    pytester.makeconftest(
        "import asyncuda.pytest_plugin as plugin\nplugin._list_gpus = lambda: ['first', 'second']"
    )
    tests = """
        def test_it(asyncuda_device, worker_id):
            assert asyncuda_device == {"gw0": 0, "gw1": 1, "gw2": 0}[worker_id]
        """
    run(tests, "-n3", "--dist=each", device="auto").assert_outcomes(passed=3)


@pytest.mark.gpu
def test_later_tests_name_the_one_that_lost_the_gpu(run):
    tests = """
        @pytest.mark.asyncio
        async def test_culprit(gpu):
            trap = await gpu.kernel("__global__ void trap() { __trap(); }", "trap")
            await trap.launch(grid=1, block=1)

        def test_victim(gpu): pass
        """
    result = run(tests, device="auto")
    result.assert_outcomes(failed=1, errors=1)
    result.stdout.fnmatch_lines(
        ["asyncuda: the gpu fixture is GPU 0*", "*test_culprit lost the GPU*"]
    )


def test_a_plain_test_that_uses_the_gpu_fixture_is_told_the_way_out(run):
    result = run("def test_plain(gpu):\n    gpu.upload(np.zeros(4))")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*RuntimeError*open_blocking(asyncuda_device)*"])
