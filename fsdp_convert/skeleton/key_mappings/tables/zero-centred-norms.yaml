# For trainers whose norms multiply by 1 + weight, where the model's multiply by the weight.
names:
  "{module...}norm.weight": {steps: [add_one]}
