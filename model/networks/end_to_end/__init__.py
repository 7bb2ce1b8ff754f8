"""`--recipe end-to-end`: RWMN and DMN+ with a learned memory, for large training sets."""
