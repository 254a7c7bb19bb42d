"""A tokenizer as its files: the tokens that they name, and the spelling that transformers 4 can read."""

import json
from dataclasses import dataclass, field
from typing import Any

from fsdp_convert.checkpoint.file_names import FileKind, file_kind
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Json
from fsdp_convert.plan.copying import Files, json_bytes

CONFIG, FAST = "tokenizer_config.json", "tokenizer.json"
_COMMON_TOKENS = {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
_V5_CLASSES = ("TokenizersBackend", "SentencePieceBackend", "PythonBackend")
# In transformers 4, these classes rebuild themselves from a SentencePiece file whenever add_prefix_space is set.
_REBUILT_CLASSES = ("LlamaTokenizer", "T5Tokenizer")


@dataclass
class SavedTokenizer:
    files: Files
    _parsed: dict[bytes, Json] = field(default_factory=dict)  # a tokenizer.json can take a second to parse

    def of_kind(self, *kinds: FileKind) -> Files:
        return {name: data for name, data in self.files.items() if file_kind(name) in kinds}

    def document(self, name: str) -> Json:
        """A JSON file's content, which is empty if the file is absent."""
        if (data := self.files.get(name, b"{}")) not in self._parsed:
            try:
                document = json.loads(data.decode())
            except ValueError as error:
                raise ModelError(
                    f"The tokenizer's {name} is not JSON in UTF-8 ({error}). Copy it again, or pass --tokenizer."
                ) from error
            self._parsed[data] = document if isinstance(document, dict) else {}
        return self._parsed[data]

    @property
    def added_tokens(self) -> dict[str, int]:
        listed = self.document(CONFIG).get("added_tokens_decoder", {})
        tokens = {token["content"]: int(number) for number, token in listed.items()}
        tokens = tokens or {token["content"]: token["id"] for token in self.document(FAST).get("added_tokens", [])}
        return self.document("added_tokens.json") | tokens

    @property
    def pieces(self) -> dict[str, int]:
        """The vocabulary apart from added tokens, if a JSON file lists it."""
        listed = self.document(FAST).get("model", {}).get("vocab") or self.document("vocab.json")
        return listed if isinstance(listed, dict) else {piece: number for number, (piece, _) in enumerate(listed)}

    @property
    def size(self) -> int:
        """The number of embeddings that its ids need."""
        ids = [*self.added_tokens.values(), *self.pieces.values()]
        return 1 + max((number for number in ids if isinstance(number, int)), default=-1)

    @property
    def has_template(self) -> bool:
        return bool(self.of_kind(FileKind.TEMPLATE) or self.document(CONFIG).get("chat_template"))

    def token_id(self, role: str) -> int | None:
        """The id of the token that has a role, such as `eos_token`."""
        token = self.document(CONFIG).get(role) or self.document("special_tokens_map.json").get(role)
        token = token.get("content") if isinstance(token, dict) else token
        if not isinstance(token, str):
            return None
        number = self.added_tokens.get(token)
        return self.pieces.get(token) if number is None else number

    @property
    def is_from_v5(self) -> bool:
        """Whether its config has anything that only transformers 5 reads."""
        config = self.document(CONFIG)
        return config.get("tokenizer_class") in _V5_CLASSES or isinstance(config.get("extra_special_tokens"), list)

    def respell_for_v4(self, base: "SavedTokenizer") -> None:
        """Rewrite a config that transformers 5 saved, so that both versions read the same tokenizer from it."""
        saved, old = self.document(CONFIG), base.document(CONFIG)
        if not (self.is_from_v5 or "backend" in saved) or not old or base.is_from_v5:
            return
        config, old_class = dict(saved), old.get("tokenizer_class")
        if config.get("tokenizer_class") in _V5_CLASSES:
            config["tokenizer_class"] = "PreTrainedTokenizerFast" if FAST in self.files else old_class
            if FAST in self.files and old_class != "PreTrainedTokenizerFast":  # version 4 would add token_type_ids
                config.setdefault("model_input_names", ["input_ids", "attention_mask"])
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        if named := {key: value for key, value in saved.items() if _is_model_token(key, value)}:
            config["extra_special_tokens"] = named
        if str(config.get("tokenizer_class")).startswith(_REBUILT_CLASSES) and old.get("add_prefix_space") is None:
            config |= {"add_prefix_space": None} if config.get("add_prefix_space") else {}
        # Version 5 keeps these two settings only as their effect, and version 4 would apply its defaults over that.
        if steps := (self.document(FAST).get("post_processor") or {}).get("single"):
            ends = {"add_bos_token": "SpecialToken" in steps[0], "add_eos_token": "SpecialToken" in steps[-1]}
            config = {key: is_added for key, is_added in ends.items() if key in old} | config
        if "added_tokens_decoder" in old:  # slow tokenizers and llama.cpp read the added tokens from here
            tokens = [dict(token) for token in self.document(FAST).get("added_tokens", [])]
            config.setdefault("added_tokens_decoder", {str(token.pop("id")): token for token in tokens})
        if config != saved:
            self.files[CONFIG] = json_bytes(dict(sorted(config.items())))


def _is_model_token(key: str, value: Any) -> bool:
    """Whether a setting names a token that only some models have, such as `image_token`."""
    return key.endswith("_token") and key not in _COMMON_TOKENS and isinstance(value, str)
