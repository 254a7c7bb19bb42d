# transformers' names, but for the mixture of experts, which is torchtitan's.
trainer: prime-rl
signs:
  - layers.{n}.mlp.experts.w1
names:
  layers.{n}.mlp.router.gate: layers.{n}.mlp.gate
  layers.{n}.mlp.expert_bias: layers.{n}.mlp.gate.e_score_correction_bias
  layers.{n}.mlp.experts.w1: layers.{n}.mlp.experts.gate_proj
  layers.{n}.mlp.experts.w3: layers.{n}.mlp.experts.up_proj
  layers.{n}.mlp.experts.w2: layers.{n}.mlp.experts.down_proj
  layers.{n}.mlp.shared_expert.w1(.weight|): layers.{n}.mlp.shared_experts.gate_proj.weight
  layers.{n}.mlp.shared_expert.w3(.weight|): layers.{n}.mlp.shared_experts.up_proj.weight
  layers.{n}.mlp.shared_expert.w2(.weight|): layers.{n}.mlp.shared_experts.down_proj.weight
  # Each expert's LoRA factors are stacked too, with or without the adapter's number after them.
  layers.{n}.mlp.experts.w1_lora_{s}.{a}: {to: "layers.{n}.mlp.experts.{e}.gate_proj.lora_{s}.{a}", steps: [unstack]}
  layers.{n}.mlp.experts.w3_lora_{s}.{a}: {to: "layers.{n}.mlp.experts.{e}.up_proj.lora_{s}.{a}", steps: [unstack]}
  layers.{n}.mlp.experts.w2_lora_{s}.{a}: {to: "layers.{n}.mlp.experts.{e}.down_proj.lora_{s}.{a}", steps: [unstack]}
  layers.{n}.mlp.experts.{p}_proj_lora_{s}: {to: "layers.{n}.mlp.experts.{e}.{p}_proj.lora_{s}", steps: [unstack]}
then: [stacked-experts]
families:
  - model_types: [qwen3_moe, glm4_moe, deepseek_v3]
  - model_types: [qwen3_5_moe_text]  # the shared expert lies beside `mlp`
    names:
      layers.{n}.shared_expert.w1: layers.{n}.mlp.shared_expert.gate_proj
      layers.{n}.shared_expert.w3: layers.{n}.mlp.shared_expert.up_proj
      layers.{n}.shared_expert.w2: layers.{n}.mlp.shared_expert.down_proj
      layers.{n}.shared_expert_gate: layers.{n}.mlp.shared_expert_gate
  - warning: >-
      prime-rl's experts are not known for this model type; w1, w3 and w2 were read as the gate, up and down
      projections like Qwen3-MoE's, and if they are not the model is wrong
