# The adapter of a LoRA run, as PEFT saves it. The base's weights are not downloaded.
#   fsdp-convert out/checkpoint-500 --config configs/lora-adapter.yaml --lora-alpha 32
base: EleutherAI/pythia-2.8b
peft: true  # finding no adapter is an error
# Shards do not store alpha. If the run did not record it either, give it here or as a flag, or name its config:
# lora-alpha: 32
# adapter-config: out/adapter_config.json
