"""The operations as torch sees them: its dispatcher, autograd, `vmap`, DTensor and `out=`. Read `operator` first."""
