"""What a warp or a CTA does to one tile: layouts, addressing, tensor-core products, the pivot loop."""
