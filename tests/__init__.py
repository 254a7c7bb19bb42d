"""The test suite. Its environment is set here, since torch and huggingface_hub read theirs on import."""

import os

# The models are tiny, and ranks outnumber cores: thread pools would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# Nothing leaves the machine. A test with its own Hub server passes HF_HUB_OFFLINE=0 and HF_ENDPOINT to the command.
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
# The default way of asking whether there is a GPU makes CUDA unusable in a forked child.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
