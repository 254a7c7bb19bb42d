# megatron-core's GPT model, with its own layers or Transformer Engine's. These rows give each layer its own tensors:
# `torch_dist` stacks them on a first axis, unless they differ in kind. A tensor that the later tables do not know
# still ends up inside the model, and is therefore refused.
trainer: Megatron
signs:
  - decoder.layers.self_attention.linear_proj
  - decoder.layers.{n}.self_attention.linear_proj
names:
  embedding.word_embeddings: model.embed_tokens
  embedding.{rest...}: model.embedding.{rest...}
  decoder.final_layernorm.{p}: model.norm.{p}
  output_layer.{p}: lm_head.{p}
  decoder.layers.self_attention.{rest...}: {to: "model.layers.{n}.self_attention.{rest...}", steps: [unstack]}
  decoder.layers.mlp.{rest...}: {to: "model.layers.{n}.mlp.{rest...}", steps: [unstack]}
  decoder.layers.{m}_layernorm.{p}: {to: "model.layers.{n}.{m}_layernorm.{p}", steps: [unstack]}
  decoder.{rest...}: model.{rest...}
then: [megatron-layers, stacked-experts]
when:
  rotary_interleaved: [interleaved-rope, interleaved-qk-norms]
  layernorm_zero_centered_gamma: zero-centred-norms
families:
  - model_types: [llama, qwen2, qwen3, qwen3_moe]
