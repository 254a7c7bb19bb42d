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
then: [stacked-experts]
families:
  - model_types: [qwen3_moe, glm4_moe, deepseek_v3]
  - warning: >-
      prime-rl's experts are not known for this model type; w1, w3 and w2 were read as the gate, up and down
      projections like Qwen3-MoE's, and if they are not the model is wrong
