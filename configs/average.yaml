# The mean of a run's last three steps, with more weight on the later ones.
#   fsdp-convert average out/ --config configs/average.yaml
base: EleutherAI/pythia-2.8b
last: 3             # or `step: [1000, 2000, 3000]`
weights: [1, 2, 3]  # in the order of training; they are normalised
output: averaged
# merge: true       # needed for adapters
