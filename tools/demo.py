"""Factor a batch of Gaussian-process covariances, and print the record, the error and the time beside torch's."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import dispatch
from tools.matrices import error, spd
from tools.timing import default_device, microseconds


def main() -> None:
    inputs = [spd("rbf", 64, 256, seed=seed, device=default_device()) for seed in range(4)]
    dispatch.cholesky(inputs[0])
    print(dispatch.last_record())
    for name, factor in (("dispatch", dispatch.cholesky_ex), ("torch", torch.linalg.cholesky_ex)):
        print(
            f"{name:>8}: error {error(inputs[0], factor(inputs[0]).L):.1f} eps, {microseconds(factor, inputs):,.0f} µs"
        )
    if not inputs[0].is_cuda:
        print("There is no GPU here, so torch did the work in both cases.")


if __name__ == "__main__":
    main()
