"""What the fork server imports once, so that no rank and no command pays for it again."""

import gc
import importlib

from tests.training.versions import has

MODULES = [
    "pytest",
    "peft",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "transformers.trainer",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.models.gpt_neox.modeling_gpt_neox",
    "tests.training.catalog",
    "fsdp_convert.cli",
    "fsdp_convert.pipeline",
    "fsdp_convert.commands.prepare_resume",
    "fsdp_convert.commands.inspect",
    "fsdp_convert.commands.against",
    "fsdp_convert.libraries.transformers.sentences",
    "fsdp_convert.skeleton.lora.adapter",
]

for module in MODULES:
    importlib.import_module(module)

# The first call compiles a thousand patterns, which every `from_pretrained` would otherwise wait for.
if has("transformers", "5"):
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")

# A collection in a child would otherwise touch, and so copy, every page of the imports.
gc.freeze()
