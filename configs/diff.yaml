# Where training moved the weights between two steps of one run.
#   fsdp-convert diff out/ out/ --config configs/diff.yaml
base: EleutherAI/pythia-2.8b
step: [500, 1000]  # the first for A, the second for B
tensors: true      # list every tensor
