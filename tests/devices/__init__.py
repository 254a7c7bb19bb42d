"""Training, converting and resuming on one kind of device: CPU ranks in `make test-slow`, CUDA in `make test-gpu`."""
