# Convert the last checkpoint of a run, verify it, and upload it. Log in first, or set HF_TOKEN.
#   fsdp-convert out/ --config configs/publish.yaml
base: EleutherAI/pythia-2.8b
step: last  # or best, by the metric that Trainer tracked
push-to-hub: your-name/your-model
private: true  # applies when the repo is new
