# A checkpoint that Trainer continues from on one GPU, or with DDP.
#   fsdp-convert prepare-resume out/checkpoint-500 --config configs/resume.yaml
base: EleutherAI/pythia-2.8b
for: trainer  # accelerate: for accelerator.load_state; under FSDP, dcp for shards or fsdp for FULL_STATE_DICT
# weights-only: true  # go on without the optimizer's state, as 8-bit optimizers must
