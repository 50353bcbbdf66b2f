"""Programmatic dependent launch: on sm_90 and newer a kernel is set up while the one before it drains."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def follow_previous_launch(CHAINED: gl.constexpr) -> None:
    """Call before touching global memory. Returns when the previous launch has ended and its stores are visible."""
    if CHAINED:
        gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def admit_next_launch(CHAINED: gl.constexpr) -> None:
    """Let the next launch's CTAs take their places now. They still wait in `follow_previous_launch`."""
    if CHAINED:
        gl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, False, 1)


def chaining(chained: bool) -> dict[str, bool]:
    """The launch arguments for a kernel that calls `follow_previous_launch`."""
    return dict(CHAINED=chained, launch_pdl=chained)
