# `attn.qkv` holds all of q, then k, then v. Older saves call it `attn.attn`, with one block for each key-value head.
trainer: LitGPT
signs:
  - transformer.h.{n}.norm_2
  - transformer.h.{n}.attn.qkv
names:
  transformer.wte: model.embed_tokens
  transformer.ln_f: model.norm
  transformer.h.{n}.norm_1: model.layers.{n}.input_layernorm
  transformer.h.{n}.norm_2: model.layers.{n}.post_attention_layernorm
  transformer.h.{n}.attn.qkv:
    to: &qkv
      - model.layers.{n}.self_attn.q_proj
      - model.layers.{n}.self_attn.k_proj
      - model.layers.{n}.self_attn.v_proj
    steps: [split_qkv]
  transformer.h.{n}.attn.attn: {to: *qkv, steps: [split_grouped_qkv]}
  transformer.h.{n}.attn.proj: model.layers.{n}.self_attn.o_proj
  transformer.h.{n}.attn.norm_{p}: model.layers.{n}.self_attn.{p}_norm
  transformer.h.{n}.mlp.fc_1: model.layers.{n}.mlp.gate_proj
  transformer.h.{n}.mlp.fc_2: model.layers.{n}.mlp.up_proj
  transformer.h.{n}.mlp.proj: model.layers.{n}.mlp.down_proj

families:
  - model_types: [llama, mistral, qwen2, qwen3, gemma]

  - model_types: [gemma2]
    names:
      transformer.h.{n}.post_attention_norm: model.layers.{n}.post_attention_layernorm
      transformer.h.{n}.norm_2: model.layers.{n}.pre_feedforward_layernorm
      transformer.h.{n}.post_mlp_norm: model.layers.{n}.post_feedforward_layernorm

  - model_types: [gpt_neox]
    names:
      transformer.wte: gpt_neox.embed_in
      transformer.ln_f: gpt_neox.final_layer_norm
      lm_head: embed_out
      transformer.h.{n}.norm_1: gpt_neox.layers.{n}.input_layernorm
      transformer.h.{n}.norm_2: gpt_neox.layers.{n}.post_attention_layernorm
      transformer.h.{n}.attn.qkv:
        to: gpt_neox.layers.{n}.attention.query_key_value
        steps: [split_qkv, group_qkv]
      transformer.h.{n}.attn.attn: gpt_neox.layers.{n}.attention.query_key_value
      transformer.h.{n}.attn.proj: gpt_neox.layers.{n}.attention.dense
      transformer.h.{n}.mlp.fc: gpt_neox.layers.{n}.mlp.dense_h_to_4h
      transformer.h.{n}.mlp.proj: gpt_neox.layers.{n}.mlp.dense_4h_to_h
