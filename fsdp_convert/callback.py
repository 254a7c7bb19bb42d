"""A Trainer callback that saves what sharded checkpoints leave out."""

import copy
from pathlib import Path
from typing import Any

from transformers import TrainerCallback


class SaveConfigCallback(TrainerCallback):  # type: ignore[misc, unused-ignore]
    """Put the config, tokenizer and adapter config beside each checkpoint, so that converting it needs no flag.

    trainer.add_callback(fsdp_convert.SaveConfigCallback())
    """

    def on_save(
        self, args: Any, state: Any, control: Any, model: Any = None, processing_class: Any = None, **_: Any
    ) -> None:
        folder = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        if not args.should_save or not folder.is_dir():
            return
        while not hasattr(model, "config") and hasattr(model, "module"):
            model = model.module
        adapters = getattr(model, "peft_config", None) or {}
        inner = model.get_base_model() if hasattr(model, "get_base_model") else getattr(model, "_orig_mod", model)
        config = copy.deepcopy(inner.config)
        config.architectures = [type(inner).__name__.removeprefix("FSDP")]
        config.save_pretrained(folder)
        if name := getattr(inner, "name_or_path", ""):  # transformers drops it from the config that it saves
            (folder / "base_model.txt").write_text(
                f"{Path(name).resolve() if Path(name).is_dir() else name}\n", "utf-8"
            )
        if inner.can_generate():
            (folder / "generation_config.json").write_text(inner.generation_config.to_json_string(), "utf-8")
        if processing_class is not None:
            processing_class.save_pretrained(folder)
        for adapter, settings in adapters.items():
            if len(adapters) > 1:
                settings.save_pretrained(folder / adapter)
            # Trainer saves the active adapter alone, without its name.
            if len(adapters) == 1 or adapter == getattr(model, "active_adapter", None):
                settings.save_pretrained(folder)
