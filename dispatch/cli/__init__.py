"""`python -m dispatch`: the probe and `--warm`."""
