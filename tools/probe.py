"""Report which tiers and kernels work. The same as `python -m dispatch`, from a checkout that is not installed."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from dispatch.cli.command_line import main

if __name__ == "__main__":
    raise SystemExit(main())
