"""The chain with which GPTQ prepares a layer: factor its Hessian, invert it, and take the inverse's upper factor."""

import argparse

import torch
from comparison import DEVICE, compare

import dispatch


def on_torch(H: torch.Tensor) -> torch.Tensor:
    return torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(H)), upper=True)


def in_place(H: torch.Tensor) -> torch.Tensor:
    dispatch.cholesky(H, out=H)
    dispatch.cholesky_inverse(H, out=H)
    return dispatch.cholesky(H, upper=True, out=H)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=11008 if DEVICE.type == "cuda" else 1024)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    torch.manual_seed(0)
    activations = torch.randn(options.features, 2 * options.features, device=DEVICE)
    hessian = activations @ activations.mT / options.features
    hessian.diagonal().add_(0.01 * hessian.diagonal().mean())
    compare(lambda: on_torch(hessian.clone()), lambda: in_place(hessian.clone()), options.repeats)
