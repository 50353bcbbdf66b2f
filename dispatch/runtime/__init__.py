"""What runs a list of launches: the compiler, the replay, and what this GPU, Triton and torch can do."""
