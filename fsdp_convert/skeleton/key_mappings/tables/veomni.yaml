# transformers' names, with each layer's experts stacked in three tensors.
trainer: VeOmni
signs:
  - layers.{n}.mlp.experts.gate_proj
then: [stacked-experts]
families:
  - model_types: [qwen2_moe, qwen3_moe, deepseek_v3]
  - warning: >-
      stacked experts are not known for this model type; they were read as [experts, out, in] like Qwen3-MoE's, and
      if the trainer stores them otherwise the model is wrong
