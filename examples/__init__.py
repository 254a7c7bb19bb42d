"""Runnable examples. A package, so that the tests can share the CPU shim."""
