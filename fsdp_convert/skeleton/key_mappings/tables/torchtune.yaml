trainer: torchtune
signs:
  - layers.{n}.sa_norm.scale
  - layers.{n}.attn.{p}_proj.lora_a.weight  # an adapter that was saved alone
names:
  tok_embeddings: model.embed_tokens
  norm.(rms_norm.|)scale: model.norm.weight
  output: lm_head
  layers.{n}.sa_norm.scale: model.layers.{n}.input_layernorm.weight
  layers.{n}.mlp_norm.scale: model.layers.{n}.post_attention_layernorm.weight
  layers.{n}.attn.output_proj: model.layers.{n}.self_attn.o_proj
  layers.{n}.attn.{p}_proj: model.layers.{n}.self_attn.{p}_proj
  layers.{n}.mlp.w1: model.layers.{n}.mlp.gate_proj
  layers.{n}.mlp.w3: model.layers.{n}.mlp.up_proj
  layers.{n}.mlp.w2: model.layers.{n}.mlp.down_proj

families:
  - model_types: [llama, mistral, gemma]
    then: [interleaved-rope]

  - model_types: [qwen2]

  # The norms go where torchtune's model applies them. Its own converter (0.6.1) swaps the two around the MLP.
  - model_types: [gemma2]
    names:
      layers.{n}.sa_scale.scale: model.layers.{n}.post_attention_layernorm.weight
      layers.{n}.mlp_norm.scale: model.layers.{n}.pre_feedforward_layernorm.weight
      layers.{n}.mlp_scale.scale: model.layers.{n}.post_feedforward_layernorm.weight
    then: [interleaved-rope]

  - model_types: [phi3]
    names:
      layers.{n}.attn.q_proj + layers.{n}.attn.k_proj + layers.{n}.attn.v_proj:
        to: model.layers.{n}.self_attn.qkv_proj
        steps: [join]
      layers.{n}.mlp.w1 + layers.{n}.mlp.w3:
        to: model.layers.{n}.mlp.gate_up_proj
        steps: [join]
