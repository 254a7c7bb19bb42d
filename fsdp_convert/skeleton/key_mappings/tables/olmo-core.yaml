trainer: OLMo-core
signs:
  - blocks.{n}.attention.w_out
names:
  embeddings: model.embed_tokens
  lm_head.norm: model.norm
  lm_head.w_out: lm_head
  blocks.{n}.attention_norm: model.layers.{n}.input_layernorm
  blocks.{n}.feed_forward_norm: model.layers.{n}.post_attention_layernorm

  blocks.{n}.attention.w_out: model.layers.{n}.self_attn.o_proj
  blocks.{n}.attention.w_q: model.layers.{n}.self_attn.q_proj
  blocks.{n}.attention.w_k: model.layers.{n}.self_attn.k_proj
  blocks.{n}.attention.w_v: model.layers.{n}.self_attn.v_proj
  blocks.{n}.attention.{p}_norm: model.layers.{n}.self_attn.{p}_norm

  blocks.{n}.feed_forward.w1: model.layers.{n}.mlp.gate_proj
  blocks.{n}.feed_forward.w3: model.layers.{n}.mlp.up_proj
  blocks.{n}.feed_forward.w2: model.layers.{n}.mlp.down_proj

  # Experts are joined along rows. The dropless kind stores w1 and w3 the other way round from the default kind.
  blocks.{n}.feed_forward_moe.router: {to: "model.layers.{n}.mlp.gate", steps: [unflatten_experts]}
  blocks.{n}.feed_forward_moe.experts.mlp.w1:
    to: model.layers.{n}.mlp.experts.gate_proj
    steps: [unflatten_experts, hidden_last]
  blocks.{n}.feed_forward_moe.experts.mlp.w3:
    to: model.layers.{n}.mlp.experts.up_proj
    steps: [unflatten_experts, hidden_last]
  blocks.{n}.feed_forward_moe.experts.mlp.w2:
    to: model.layers.{n}.mlp.experts.down_proj
    steps: [unflatten_experts, transpose]
then: [stacked-experts]

families:
  - model_types: [llama, qwen3]

  - model_types: [olmo2, olmo3, flex_olmo]  # each norm follows its block
    names:
      blocks.{n}.attention_norm: model.layers.{n}.post_attention_layernorm
      blocks.{n}.feed_forward_norm: model.layers.{n}.post_feedforward_layernorm

  - model_types: [olmoe, qwen3_moe]
    warning: >-
      this model type has each norm before its block, and OLMo-core's names do not show where the run had them; if
      it used reordered norms, as its OLMoE recipe does, the model is wrong and --base must be a FlexOlmo model
