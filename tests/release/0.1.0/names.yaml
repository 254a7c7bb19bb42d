names:
  (wte|embed): model.embed_tokens
  final_norm.scale: model.norm.weight
  unembed: lm_head
  "stack.{n}.{p}_norm": "model.layers.{n}.{p}_layernorm"
  "stack.{n}.mix.out": "model.layers.{n}.self_attn.o_proj"
  "stack.{n}.mix.qkv":
    to: ["model.layers.{n}.self_attn.q_proj", "model.layers.{n}.self_attn.k_proj", "model.layers.{n}.self_attn.v_proj"]
    steps: [split_qkv]
  "stack.{n}.ffn.top + stack.{n}.ffn.bottom": {to: "model.layers.{n}.mlp.down_proj", steps: [join]}
  "stack.{n}.ffn.(w_|weight_){p}": {to: "model.layers.{n}.mlp.{p}_proj", steps: [transpose]}
  "stack.{n}.statistics.{rest...}": null
then: [interleaved-rope]
