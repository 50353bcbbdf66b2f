"""Make `triton_kernels.cholesky` importable, whatever else is called `triton_kernels`.

Ours is a namespace package. The Triton project and vLLM have regular packages of that name, and a regular package
hides a namespace package wherever it is on the path. Python does not look at a package's parent once the package is
in `sys.modules`. So ours goes there from its own folder, and the name `triton_kernels` stays free for the other.
"""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

NAME = "triton_kernels.cholesky"
PARENT = Path(__file__).parents[2] / "triton_kernels"


def register_portable_package() -> None:
    """Imports no kernel, and so no Triton."""
    spec = None if NAME in sys.modules else importlib.machinery.PathFinder.find_spec(NAME, [str(PARENT)])
    if spec is not None and spec.loader is not None:
        package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        sys.modules[NAME] = package
