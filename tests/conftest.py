"""With a GPU the kernels run natively. Without one, Triton's interpreter and `gluon_on_cpu` run the same code."""

import fcntl
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # must precede the first import of Triton
    from tests.harness import triton_on_cpu

    triton_on_cpu.quicken()
torch.set_num_threads(1)  # the tests run in parallel processes
pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--trust", action="store_true", help="also run compute-sanitizer and the soak, on the GPU")
    parser.addoption("--matrices", metavar="FOLDER", help="as --matrices=FOLDER: also factor its symmetric .mtx files")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes long on two cores, and runs only with --slow or --trust")
    if config.getoption("--trust") and not torch.cuda.is_available():
        raise pytest.UsageError("--trust needs a GPU, and torch finds none. Leave it out to test on the CPU.")


def pytest_collection_modifyitems(config, items):
    if not (config.getoption("--slow") or config.getoption("--trust")):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture
def trust(request, tmp_path_factory):
    """A file that each such test holds a shared lock on, whichever process runs it."""
    if not request.config.getoption("--trust"):
        pytest.skip("needs --trust, and a GPU")
    with (tmp_path_factory.getbasetemp().parent / "trust.lock").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield lock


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
