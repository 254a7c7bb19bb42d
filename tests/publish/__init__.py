"""Tests of publishing an output."""
