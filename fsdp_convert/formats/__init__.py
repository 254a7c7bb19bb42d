"""The file formats of checkpoints, each read into `Contents` without running any of its pickles."""
