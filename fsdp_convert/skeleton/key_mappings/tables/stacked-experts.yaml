# From `experts.gate_proj` and `up_proj` [experts, expert width, width] and `down_proj` [experts, width, expert width]
# to the form that the model has.
families:
  - model_has: "{mlp...}.experts.gate_up_proj"
    names:
      "{mlp...}.experts.gate_proj + {mlp...}.experts.up_proj":
        to: "{mlp...}.experts.gate_up_proj"
        steps: [join(1)]
  - names:  # transformers 4 has one module for each expert
      "{mlp...}.experts.{p}_proj":
        to: "{mlp...}.experts.{e}.{p}_proj.weight"
        steps: [unstack]
