"""Tests of verifying an output."""
