"""Tests of planning an output."""
