"""From a `Call` to a plan that runs it. Read `execution` first."""
