"""The output in other software. These tests download a model and programs: `make test-interop`."""
