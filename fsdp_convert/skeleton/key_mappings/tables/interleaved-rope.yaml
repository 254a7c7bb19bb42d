# For trainers whose RoPE rotates neighbouring rows of a head. transformers pairs row i with row i + half.
names:
  model.layers.{n}.self_attn.q_proj: {steps: [deinterleave_rope]}
  model.layers.{n}.self_attn.k_proj: {steps: [deinterleave_rope]}
