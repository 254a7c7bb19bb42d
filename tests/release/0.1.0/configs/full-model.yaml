# A full fine-tune, as a drop-in for its base.
#   fsdp-convert out/checkpoint-500 --config configs/full-model.yaml
# Keys are the command's long options. A flag overrides the key of the same name.
base: EleutherAI/pythia-2.8b  # the model that training started from
dtype: auto                   # fp32 master weights are narrowed to the base's dtype
max-shard-size: 5GB
verify: forward               # run the written files on a short input
