"""The warp-specialized attention kernel for Hopper, in Gluon."""
