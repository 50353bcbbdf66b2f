"""What a launcher returns."""

from typing import Any

# A kernel, its number of programs and its arguments, to be run as `kernel[(programs,)](**arguments)`.
Launch = tuple[Any, int, dict[str, Any]]
