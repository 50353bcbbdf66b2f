"""How one warp, CTA or launch waits for another."""
