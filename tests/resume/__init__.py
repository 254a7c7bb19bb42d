"""Tests of `prepare-resume`."""
