# The norm of a query or key head has a weight for each of its rows, so it follows `interleaved-rope`.
names:
  model.layers.{n}.self_attn.{p}_norm: {steps: [deinterleave_rope]}
