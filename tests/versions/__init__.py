"""Tests that hold under every supported release of the libraries. `make test-versions` runs them under four."""
