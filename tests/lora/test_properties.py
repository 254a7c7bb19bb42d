"""Random ranks, targets and options agree with PEFT's own unmerged forward pass."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.lora.runs import STYLES, Run, Scenario, lora
from tests.lora.scenarios import gpt2
from tests.training import models

pytestmark = pytest.mark.slow

# For each model: what may be adapted, and what may be trained whole instead.
_MODELS = {
    models.llama: (["q_proj", "1.self_attn.k_proj", "o_proj", "down_proj", "embed_tokens", "lm_head"], ["norm"]),
    models.tied_qwen2: (["q_proj", "v_proj", "0.mlp.up_proj", "embed_tokens", "lm_head"], ["input_layernorm"]),
    models.neox: (["query_key_value", "dense", "dense_4h_to_h", "embed_in", "lm_head"], ["final_layer_norm"]),
    gpt2: (["c_attn", "attn.c_proj", "c_fc", "wte", "lm_head"], ["ln_f"]),
}
_RANKS, _ALPHAS = st.integers(1, 9), st.sampled_from([0.5, 1, 3, 12])


@st.composite
def _choices(draw):
    build = draw(st.sampled_from(list(_MODELS)))
    layers, norms = _MODELS[build]
    targets = draw(st.lists(st.sampled_from(layers), min_size=1, unique=True))
    whole = [*norms, *(name for name in layers[-2:] if name not in targets)]
    fields = {
        "r": draw(_RANKS),
        "lora_alpha": draw(_ALPHAS),
        "target_modules": targets,
        "rank_pattern": draw(st.dictionaries(st.sampled_from(targets), _RANKS, max_size=2)),
        "modules_to_save": draw(st.lists(st.sampled_from(whole), unique=True)) or None,
        "bias": draw(st.sampled_from(["none", "lora_only", "all"])),
        "use_dora": draw(st.booleans()),
    }
    if config := draw(st.booleans()):
        fields["use_rslora"] = draw(st.booleans())
        fields["alpha_pattern"] = draw(st.dictionaries(st.sampled_from(targets), _ALPHAS, max_size=2))
    # Of resized embeddings of which one has LoRA, PEFT saves only that one.
    can_resize = sum(name in targets for name in layers[-2:]) != 1
    setting = {
        "build": build,
        "vocab_size": draw(st.sampled_from([None, 72])) if can_resize else None,
        "adapter_name": draw(st.sampled_from(["default", "__train__"])),
    }
    saving = {"style": draw(st.sampled_from(STYLES)), "optimizer": draw(st.booleans()), "config": config}
    return fields, setting, saving


@pytest.mark.fuzz
@settings(phases=[Phase.generate])  # Shrinking takes minutes, and an example is short as it is.
@given(_choices())
def test_any_lora_comes_back_as_an_adapter_and_merged(choices):
    fields, setting, saving = choices
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Scenario(lora(**fields), **setting), Path(folder))
        checkpoint = run.save(**saving)
        run.assert_adapter(run.convert(checkpoint, lora_alpha=fields["lora_alpha"]))
        run.assert_merged(run.convert(checkpoint, lora_alpha=fields["lora_alpha"], merge=True))
