"""Tiny 4-bit bases that the real bitsandbytes wrote, each beside the values that it dequantises them to.

Run this module, with bitsandbytes installed, to write the archive again.
"""

import shutil
import tempfile
from pathlib import Path

import torch
import transformers as tf

from tests.training import models

ARCHIVE = Path(__file__).parent / "bitsandbytes_bases.tar.xz"
# Each with its settings and its model's sizes. The nested scales fill more than one of their own blocks.
BASES = {
    "nf4-of-odd-sizes": ({"quant_type": "nf4"}, {"hidden_size": 15, "num_attention_heads": 1, "head_dim": 8}),
    "nf4-nested-in-bfloat16": (
        {"quant_type": "nf4", "use_double_quant": True, "quant_storage": "bfloat16"},
        {"intermediate_size": 1031},
    ),
    "fp4-in-float32": ({"quant_type": "fp4", "quant_storage": "float32"}, {}),
}


def _write(folder: Path, settings: dict, sizes: dict) -> None:
    from bitsandbytes.functional import dequantize_4bit

    plain = models.llama(num_hidden_layers=1, **sizes)
    plain.save_pretrained(folder / "values")
    config = tf.BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{key}": value for key, value in settings.items()})
    model = type(plain).from_pretrained(folder / "values", quantization_config=config, device_map={"": "cpu"})
    model.save_pretrained(folder / "base")
    for name, weight in model.named_parameters():
        if state := getattr(weight, "quant_state", None):
            assert state.dtype == torch.float32
            plain.get_parameter(name).data = dequantize_4bit(weight.data, state)
    plain.save_pretrained(folder / "values")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        for name, (settings, sizes) in BASES.items():
            _write(Path(root, name), settings, sizes)
        shutil.make_archive(str(ARCHIVE).removesuffix(".tar.xz"), "xztar", root, owner="root", group="root")
