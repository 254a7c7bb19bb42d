# An exact copy of the weights, checked in every way, before the shards are deleted.
#   fsdp-convert out/checkpoint-500 --config configs/archive.yaml
# The optimizer's state is not part of it: configs/resume.yaml keeps that.
base: EleutherAI/pythia-2.8b
dtype: keep   # no rounding
verify: full  # read the checkpoint a second way, and compare every tensor and the logits
strict: true  # any warning, or any check that cannot run, is a refusal
