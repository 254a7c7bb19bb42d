# torchtitan 0.2 to 0.4. Meta Lingua has the names of 0.2. w1 is the gate projection, w3 up and w2 down.
trainer: torchtitan
signs:
  - layers.{n}.attention.(wo|wq|qkv_linear.wqkv)
names:
  tok_embeddings: model.embed_tokens
  norm: model.norm
  (output|output.tied_module|lm_head): lm_head
  layers.{n}.attention_norm: model.layers.{n}.input_layernorm
  layers.{n}.ffn_norm: model.layers.{n}.post_attention_layernorm

  layers.{n}.attention.(qkv_linear.|)wq: model.layers.{n}.self_attn.q_proj
  layers.{n}.attention.(qkv_linear.|)wk: model.layers.{n}.self_attn.k_proj
  layers.{n}.attention.(qkv_linear.|)wv: model.layers.{n}.self_attn.v_proj
  layers.{n}.attention.(qkv_linear.|)wqkv:
    to:
      - model.layers.{n}.self_attn.q_proj
      - model.layers.{n}.self_attn.k_proj
      - model.layers.{n}.self_attn.v_proj
    steps: [split_grouped_qkv]
  layers.{n}.attention.wo: model.layers.{n}.self_attn.o_proj
  layers.{n}.attention.{p}_norm: model.layers.{n}.self_attn.{p}_norm

  layers.{n}.feed_forward.w1: model.layers.{n}.mlp.gate_proj
  layers.{n}.feed_forward.w3: model.layers.{n}.mlp.up_proj
  layers.{n}.feed_forward.w2: model.layers.{n}.mlp.down_proj
  layers.{n}.feed_forward.w13:
    to: ["model.layers.{n}.mlp.gate_proj", "model.layers.{n}.mlp.up_proj"]
    steps: [unstack]

  layers.{n}.(moe|feed_forward).router.gate: model.layers.{n}.mlp.gate
  layers.{n}.(moe|feed_forward).expert_bias(_E|): model.layers.{n}.mlp.gate.e_score_correction_bias
  layers.{n}.moe.(experts.w1|routed_experts.inner_experts.w1_EFD): model.layers.{n}.mlp.experts.gate_proj
  layers.{n}.moe.(experts.w3|routed_experts.inner_experts.w3_EFD): model.layers.{n}.mlp.experts.up_proj
  layers.{n}.moe.(experts.w2|routed_experts.inner_experts.w2_EDF): model.layers.{n}.mlp.experts.down_proj
  layers.{n}.feed_forward.routed_experts.w2.weight: model.layers.{n}.mlp.experts.down_proj
  layers.{n}.feed_forward.routed_experts.w13.weight:
    to: ["model.layers.{n}.mlp.experts.gate_proj", "model.layers.{n}.mlp.experts.up_proj"]
    steps: [unstack(1)]
  layers.{n}.moe.shared_experts.w1: model.layers.{n}.mlp.shared_experts.gate_proj
  layers.{n}.moe.shared_experts.w3: model.layers.{n}.mlp.shared_experts.up_proj
  layers.{n}.(moe|feed_forward).shared_experts.w2: model.layers.{n}.mlp.shared_experts.down_proj
  layers.{n}.feed_forward.shared_experts.w13:
    to: ["model.layers.{n}.mlp.shared_experts.gate_proj", "model.layers.{n}.mlp.shared_experts.up_proj"]
    steps: [unstack]

families:
  - model_types: [llama, mistral]
    then: [interleaved-rope]

  - model_types: [qwen3, qwen3_moe]
    then: [stacked-experts]

  - model_types: [deepseek_v3]
    needs: [rope_interleave]  # the rows keep torchtitan's order, so the model must rotate neighbours too
    names:
      layers.{n}.attention.wq_a: model.layers.{n}.self_attn.q_a_proj
      layers.{n}.attention.q_norm: model.layers.{n}.self_attn.q_a_layernorm
      layers.{n}.attention.wq_b: model.layers.{n}.self_attn.q_b_proj
      layers.{n}.attention.wkv_a: model.layers.{n}.self_attn.kv_a_proj_with_mqa
      layers.{n}.attention.kv_norm: model.layers.{n}.self_attn.kv_a_layernorm
      layers.{n}.attention.(inner_attention.|)wkv_b: model.layers.{n}.self_attn.kv_b_proj
    then: [stacked-experts]

  - model_types: [gpt_oss]
    names:
      layers.{n}.attention.sinks: model.layers.{n}.self_attn.sinks
      layers.{n}.(moe|feed_forward).router.gate: model.layers.{n}.mlp.router
      # 0.2 and 0.3 already interleave the gate and up rows.
      layers.{n}.moe.(experts|routed_experts.inner_experts).mlp1_weight(_EGD|):
        to: model.layers.{n}.mlp.experts.gate_up_proj
        steps: [transpose]
      layers.{n}.moe.(experts|routed_experts.inner_experts).mlp1_bias(_EG|):
        to: model.layers.{n}.mlp.experts.gate_up_proj_bias
      layers.{n}.moe.(experts|routed_experts.inner_experts).mlp2_weight(_EDF|):
        to: model.layers.{n}.mlp.experts.down_proj
        steps: [transpose]
      layers.{n}.moe.(experts|routed_experts.inner_experts).mlp2_bias(_ED|):
        to: model.layers.{n}.mlp.experts.down_proj_bias
      layers.{n}.feed_forward.routed_experts.w13.weight:
        to: model.layers.{n}.mlp.experts.gate_up_proj
        steps: [unstack(1), interleave(1), transpose]
      layers.{n}.feed_forward.routed_experts.w13.bias:
        to: model.layers.{n}.mlp.experts.gate_up_proj_bias
        steps: [unstack(1), interleave(1)]
      layers.{n}.feed_forward.routed_experts.w2.weight:
        to: model.layers.{n}.mlp.experts.down_proj
        steps: [transpose]
      layers.{n}.feed_forward.routed_experts.w2.bias: model.layers.{n}.mlp.experts.down_proj_bias

  - model_types: [llama4_text]  # transformers' Llama 4 rotates neighbours, as torchtitan's does
    names:
      layers.{n}.feed_forward.w1: model.layers.{n}.feed_forward.gate_proj
      layers.{n}.feed_forward.w3: model.layers.{n}.feed_forward.up_proj
      layers.{n}.feed_forward.w2: model.layers.{n}.feed_forward.down_proj
      layers.{n}.moe.router.gate: model.layers.{n}.feed_forward.router
      layers.{n}.moe.experts.w1 + layers.{n}.moe.experts.w3:
        to: model.layers.{n}.feed_forward.experts.gate_up_proj
        steps: [join(1), transpose]
      layers.{n}.moe.experts.w2:
        to: model.layers.{n}.feed_forward.experts.down_proj
        steps: [transpose]
      layers.{n}.moe.shared_experts.w1: model.layers.{n}.feed_forward.shared_expert.gate_proj
      layers.{n}.moe.shared_experts.w3: model.layers.{n}.feed_forward.shared_expert.up_proj
      layers.{n}.moe.shared_experts.w2: model.layers.{n}.feed_forward.shared_expert.down_proj
