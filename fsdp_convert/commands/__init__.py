"""One file for each verb other than `convert`, which is `pipeline.py`."""
