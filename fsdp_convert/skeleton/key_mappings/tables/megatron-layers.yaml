# Within one of Megatron's layers. Transformer Engine fuses a norm into the linear layer that follows it.
# linear_fc1 is the gate's rows and then the up projection's, or is saved as these two, `_w` and `_v`.
names:
  model.layers.{n}.self_attention.linear_qkv.layer_norm_{p}: model.layers.{n}.input_layernorm.{p}
  model.layers.{n}.(mlp.linear_fc1.layer_norm_|pre_mlp_layernorm.){p}: model.layers.{n}.post_attention_layernorm.{p}

  model.layers.{n}.self_attention.linear_qkv:
    to:
      - model.layers.{n}.self_attn.q_proj
      - model.layers.{n}.self_attn.k_proj
      - model.layers.{n}.self_attn.v_proj
    steps: [split_grouped_qkv]
  model.layers.{n}.self_attention.linear_proj: model.layers.{n}.self_attn.o_proj
  model.layers.{n}.self_attention.{p}_layernorm: model.layers.{n}.self_attn.{p}_norm

  model.layers.{n}.mlp.linear_fc1:
    to: ["model.layers.{n}.mlp.gate_proj", "model.layers.{n}.mlp.up_proj"]
    steps: [split]
  model.layers.{n}.mlp.linear_fc1.{p}_w: model.layers.{n}.mlp.gate_proj.{p}
  model.layers.{n}.mlp.linear_fc1.{p}_v: model.layers.{n}.mlp.up_proj.{p}
  model.layers.{n}.mlp.linear_fc2: model.layers.{n}.mlp.down_proj
  model.layers.{n}.mlp.router: model.layers.{n}.mlp.gate

  # Experts, stacked on a first axis.
  model.layers.{n}.mlp.experts.experts.linear_fc1.weight:
    to: &gate_and_up ["model.layers.{n}.mlp.experts.gate_proj", "model.layers.{n}.mlp.experts.up_proj"]
    steps: [split(1)]
  model.layers.{n}.mlp.experts.experts.linear_fc2.weight: &down model.layers.{n}.mlp.experts.down_proj

  # Experts, each with its number.
  model.layers.{n}.mlp.experts.(local_|)experts.{e}.linear_fc1.weight_w: &stack_gate
    {to: "model.layers.{n}.mlp.experts.gate_proj", steps: [stack]}
  model.layers.{n}.mlp.experts.(local_|)experts.{e}.linear_fc1.weight_v: &stack_up
    {to: "model.layers.{n}.mlp.experts.up_proj", steps: [stack]}
  model.layers.{n}.mlp.experts.(local_|)experts.{e}.linear_fc1.weight: &stack_both
    {to: *gate_and_up, steps: [stack, split(1)]}
  model.layers.{n}.mlp.experts.(local_|)experts.{e}.linear_fc2.weight: &stack_down {to: *down, steps: [stack]}

  # Transformer Engine's grouped experts.
  model.layers.{n}.mlp.experts.linear_fc1.weight{e}_w: *stack_gate
  model.layers.{n}.mlp.experts.linear_fc1.weight{e}_v: *stack_up
  model.layers.{n}.mlp.experts.linear_fc1.weight{e}: *stack_both
  model.layers.{n}.mlp.experts.linear_fc2.weight{e}: *stack_down
