# Convert each step while training runs, for an evaluation queue. A restart skips what is done.
#   fsdp-convert watch out/ --config configs/watch.yaml
base: EleutherAI/pythia-2.8b
output: converted   # gets one hf-checkpoint-N for each step; a URL such as s3://models/run-7 works too
idle-timeout: 7200  # end after two hours with no new step; keep it above the time between saves
dtype: bf16
device: cpu         # leave the GPUs to training
# push-to-hub: you/run-7  # each step to its own branch, step-N
