# Every checkpoint of a run, for evaluation. Run it again as training goes on: only new steps are converted.
#   fsdp-convert out/ --config configs/every-step.yaml
base: EleutherAI/pythia-2.8b
step: all          # or a list, such as [500, 1000]
output: converted  # gets one hf-checkpoint-N for each step
skip-existing: true
dtype: bfloat16
verify: tensors    # checksums, names, shapes and finite values, with no forward pass
