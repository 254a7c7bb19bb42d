"""Tests of rebuilding the trained model."""
