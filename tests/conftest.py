"""With a GPU the kernels run natively. Without one, Triton's interpreter and `gluon_on_cpu` run the same code."""

import fcntl
import os
import time

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # must precede the first import of Triton
    from tests.harness import triton_on_cpu

    triton_on_cpu.quicken()
torch.set_num_threads(1)  # the tests run in parallel processes
pytest.register_assert_rewrite("tests.support", "tests.harness.soak_calls")


# The parts of --trust, and how many processes of pytest each takes. The first five start processes of their own.
PARTS = dict(memcheck=1, racecheck=1, initcheck=1, synccheck=1, soak=1)
PARTS |= dict(search=4, graphs=4, sizes=1, compiler=8, rest=12)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--trust", action="store_true", help="also run compute-sanitizer, the soak and the search")
    parser.addoption(
        "--trust-part", action="append", default=[], choices=PARTS, metavar="PART",
        help=f"as --trust-part=PART: run only this part of --trust; repeatable. One of {', '.join(PARTS)}",
    )  # fmt: skip
    parser.addoption("--matrices", metavar="FOLDER", help="as --matrices=FOLDER: also factor its symmetric .mtx files")


def pytest_xdist_auto_num_workers(config):
    """Each imports torch, so parts get no more than they can use. One needs no worker at all."""
    if parts := config.getoption("--trust-part"):
        count = min(os.cpu_count(), sum(PARTS[part] for part in parts))
        return 0 if count == 1 else count
    return None


class FailuresAtOnce:
    """pytest shows them at its end, which a run that is cut short never reaches."""

    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self.config.pluginmanager.get_plugin("terminalreporter")
            terminal.write(f"\nFAILED {report.nodeid}\n{report.longreprtext[-3000:]}\n", flush=True)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes long on two cores, and runs only with --slow or --trust")
    config.addinivalue_line("markers", "part(name): the part of --trust that it is in, if that is not the rest")
    config.option.trust |= bool(config.getoption("--trust-part"))
    if config.option.trust and not torch.cuda.is_available() and not config.option.collectonly:
        raise pytest.UsageError("--trust needs a GPU, and torch finds none. Leave it out to test on the CPU.")
    if config.option.trust and not hasattr(config, "workerinput"):
        config.pluginmanager.register(FailuresAtOnce(config))


def pytest_ignore_collect(collection_path, config):
    """A part does not wait for the imports of the files that mark none."""
    parts, is_test = config.getoption("--trust-part"), collection_path.match("test_*.py")
    return (
        True if parts and "rest" not in parts and is_test and "mark.part(" not in collection_path.read_text() else None
    )


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if parts := config.getoption("--trust-part"):
            return item.get_closest_marker("part", pytest.mark.part("rest")).args[0] in parts
        return config.option.slow or config.option.trust or not item.get_closest_marker("slow")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture
def trust(request, tmp_path_factory):
    """A file that each such test of this run holds a shared lock on, whichever process runs it."""
    if not request.config.option.trust:
        pytest.skip("needs --trust, and a GPU")
    own = tmp_path_factory.getbasetemp()
    with ((own.parent if hasattr(request.config, "workerinput") else own) / "trust.lock").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield lock


@pytest.fixture
def progress(capfd):
    """Prints a line at once, after the seconds that the test has run."""
    start = time.monotonic()
    with capfd.disabled():
        terminal = os.dup(2)
    yield lambda line: os.write(terminal, f"{time.monotonic() - start:4.0f} s  {line}\n".encode())
    os.close(terminal)


@pytest.fixture(autouse=True)
def own_tables(tmp_path, monkeypatch):
    """An empty folder of tuning tables, so that those of whoever runs the tests play no part."""
    monkeypatch.setenv("GLUON_CHOLESKY_TABLES", str(tmp_path / "tables"))
    return tmp_path / "tables"


@pytest.fixture(autouse=True)
def shared_gpu():
    """Other test processes need the memory that this one has cached."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 28:
        torch.cuda.empty_cache()


@pytest.fixture
def fresh_caches():
    """For tests that change what plans depend on."""
    from tests.support import clear_caches

    clear_caches()
    yield
    clear_caches()
