"""Import this before GPyTorch or BoTorch, which cannot otherwise be imported on torch 2.16.

Their `linear_operator` 0.6.1 decorates two functions with `torch.jit.script`, which torch no longer has. Both are
ordinary Python too, so here they stay as they are.
"""

from unittest import mock

import torch

if not hasattr(torch.jit, "script"):
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        import linear_operator  # noqa: F401
