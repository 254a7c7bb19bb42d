# A LoRA run merged into its base, for servers that take only whole models.
#   fsdp-convert out/checkpoint-500 --config configs/lora-merge.yaml --lora-alpha 32
base: EleutherAI/pythia-2.8b  # the very model that the adapter was trained on: after SFT, not the pretrained one
merge: true
# Shards do not store alpha. If the run did not record it either, give it here or as a flag, or name its config:
# lora-alpha: 32
# adapter-config: out/adapter_config.json
