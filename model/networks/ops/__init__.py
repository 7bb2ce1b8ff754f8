"""Efficient implementations of the models' operations. The tests compare them with reference implementations."""
