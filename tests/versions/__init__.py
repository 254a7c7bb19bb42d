"""Tests that hold under every supported release of the libraries. `make test-old` runs them under old ones."""
