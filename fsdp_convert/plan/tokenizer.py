"""Which tokenizer and chat template an output gets: those of --tokenizer, else the checkpoint's, else the base's."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property

from fsdp_convert.checkpoint.base import Base, open_repo
from fsdp_convert.checkpoint.file_names import TOKENIZER_KINDS, FileKind
from fsdp_convert.errors import MissingOption, ModelError
from fsdp_convert.options import StrPath
from fsdp_convert.plan.copying import listed, read_files, read_from_run
from fsdp_convert.plan.saved_tokenizer import CONFIG, FAST, SavedTokenizer
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.padding import KEEP_ROWS, was_cut
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.store import LocalStore, Place

_TOKENIZER = (FileKind.VOCABULARY, FileKind.VOCABULARY_AID, FileKind.TOKENIZER_SETTINGS)
_NEEDS_NO_VOCABULARY = re.compile(r"(ByT5|Canine|Perceiver|Dia)Tokenizer")


def has_tokenizer(folder: Place) -> bool:
    return CONFIG in folder.entries or bool(listed(folder, FileKind.VOCABULARY))


def _tokenizer_folder(base: Base) -> Place:
    """A model in a subfolder may leave its tokenizer at the top of the repo."""
    return base.folder if len(base.chain) == 1 and has_tokenizer(base.folder) else base.named_folder


def _read(folder: Place, notes: Notes) -> SavedTokenizer:
    return SavedTokenizer(read_files(folder, listed(folder, *TOKENIZER_KINDS), notes))


@dataclass
class TokenizerChoice:
    skeleton: Skeleton
    name: StrPath | None  # that of --tokenizer
    is_for_inference: bool = True  # a script that resumes training brings its own tokenizer
    _base_faults: Notes = field(default_factory=Notes)  # they matter only if the base's tokenizer is used

    @cached_property
    def given(self) -> Place | None:
        if self.name is None:
            return None
        if not has_tokenizer(folder := open_repo(self.name, None, LocalStore())):
            raise ModelError(f"--tokenizer {self.name} holds no tokenizer files. Pass the folder of a saved tokenizer.")
        return folder

    @cached_property
    def _owner(self) -> Base:
        """The base whose tokenizer counts. An adapter that has none leaves that to its own base."""
        *adapters, model = self.skeleton.base.chain
        return next((adapter for adapter in adapters if has_tokenizer(adapter.named_folder)), model)

    @cached_property
    def base_folder(self) -> Place:
        return _tokenizer_folder(self._owner)

    @cached_property
    def base(self) -> SavedTokenizer:
        if self.skeleton.base.is_own_config:  # that folder is the checkpoint's, and is read as such
            return SavedTokenizer({})
        return _read(self.base_folder, self._base_faults)

    @cached_property
    def pretrained(self) -> SavedTokenizer:
        """That of the model beneath any adapters, which is the one that the base's config was written for."""
        model = self.skeleton.base.chain[-1]
        return self.base if self._owner is model else _read(_tokenizer_folder(model), Notes())

    @cached_property
    def _is_resized(self) -> bool:
        """Whether the vocabulary changed after the base's tokenizer was saved, be that under an earlier adapter."""
        stage = self.skeleton
        while not stage.is_resized and stage.base.name != self._owner.name and stage.base_adapter:
            stage = stage.base_adapter
        return stage.is_resized

    def choose(self, *, from_base: bool = True) -> SavedTokenizer:
        """`from_base` is False for an adapter, which needs a tokenizer only if training had its own."""
        if not self.skeleton.architecture.reads_text:
            return SavedTokenizer({})
        own, source = self._gather()
        has_own_template = own.has_template
        if source is None:
            self._warn_of_unused()
            self._require_tokens_for_rows(own)
            if from_base or own.files:
                own.files = self.base.of_kind(*_TOKENIZER) | own.files
                self.skeleton.notes.extend(self._base_faults)
        else:
            self._complete(own, source)
        if from_base or own.files:
            self._add_base_templates(own)
            own.respell_for_v4(self.pretrained)
            self._check(own, is_trained=source is not None)
        self._say_whose(own, source, has_own_template)
        return own

    def _require_tokens_for_rows(self, own: SavedTokenizer) -> None:
        """Rows that the base's tokenizer never produces are added tokens or padding, and only the user knows which."""
        base, rows = self._owner.name, self.skeleton.architecture.vocabulary
        if not (self._is_resized and rows and self.base.of_kind(*_TOKENIZER)):
            return
        tokenizer = replace(self.base, files=self.base.of_kind(*_TOKENIZER) | own.files)
        if tokenizer.size >= rows:
            return
        missing = MissingOption(
            f"Training resized the embeddings to {rows} rows, but the only tokenizer is the base's, which has fewer "
            "tokens and so cannot produce any that were added.",
            f"Pass --tokenizer with the one that was trained with, or --tokenizer {base} if the rows are padding.",
            option="tokenizer",
            question=f"Folder or Hub id of the trained tokenizer ({base} if the rows are padding)",
        )
        if self.is_for_inference:
            raise missing
        self.skeleton.notes.add("warning", "resized-with-base-tokenizer", str(missing))

    def _say_whose(self, shipped: SavedTokenizer, source: Place | None, has_own_template: bool) -> None:
        """A checkpoint without a tokenizer cannot show that training changed the chat template."""
        if source is None and not has_tokenizer(self.base_folder):
            return
        whose = "the base's" if source is None else f"from {self.name or source}"
        if not shipped.files:
            template = "with its chat template if it has one; the adapter holds no copy"
        elif not shipped.has_template:
            template = "with no chat template"
        elif has_own_template == (source is not None):
            template = "with its chat template"
        else:
            template = f"with the {'checkpoint' if has_own_template else 'base'}'s chat template"
        remedy = "" if self.name else " (--tokenizer takes another)"
        self.skeleton.notes.add("note", "tokenizer-source", f"{whose}, {template}{remedy}")

    def _gather(self) -> tuple[SavedTokenizer, Place | None]:
        """The nearest whole tokenizer and its folder. Settings and templates in nearer folders outrank its own."""
        checkpoint, notes = self.skeleton.checkpoint, self.skeleton.notes
        nearer, has_template = SavedTokenizer({}), False
        for folder in [self.given] if self.given else checkpoint.sidecars.side_folders():
            paths = listed(folder, *TOKENIZER_KINDS)
            found = SavedTokenizer(
                read_files(folder, paths, notes)
                if self.given
                else read_from_run(folder, paths, checkpoint.place, notes)
            )
            if not has_template:
                nearer.files |= found.of_kind(FileKind.TEMPLATE)
                has_template = found.has_template
            if self._is_whole(found):
                found.files = found.of_kind(*_TOKENIZER) | nearer.files
                return found, folder
            if has_tokenizer(folder):
                nearer.files = found.of_kind(FileKind.TOKENIZER_SETTINGS) | nearer.files
                notes.add(
                    "warning",
                    "tokenizer-incomplete",
                    f"the tokenizer in {folder} lacks its vocabulary, which is taken from the run or the base if they "
                    "have one. Tokens that training added may be lost: copy it again, or pass --tokenizer",
                )
        return nearer, None

    def _is_whole(self, tokenizer: SavedTokenizer) -> bool:
        vocabulary = tokenizer.of_kind(FileKind.VOCABULARY)
        if vocabulary.keys() == {"vocab.json"} and "merges.txt" in self.base_folder.entries:
            return "merges.txt" in tokenizer.files
        if vocabulary:
            return True
        config = tokenizer.document(CONFIG)
        has_own_code = "auto_map" in config and not listed(self.base_folder, FileKind.VOCABULARY)
        return has_own_code or bool(_NEEDS_NO_VOCABULARY.fullmatch(str(config.get("tokenizer_class"))))

    def _complete(self, own: SavedTokenizer, source: Place) -> None:
        """Add the base's files for the same vocabulary: transformers 5 saves none that slow tokenizers read."""
        has_settings = bool(own.of_kind(FileKind.TOKENIZER_SETTINGS))
        wanted = self.base.of_kind(FileKind.VOCABULARY, FileKind.VOCABULARY_AID)
        wanted |= {} if has_settings else self.base.of_kind(FileKind.TOKENIZER_SETTINGS)
        # These two list the added tokens too, and would outrank the trained files.
        wanted = {name: data for name, data in wanted.items() if name not in (*own.files, FAST, "tekken.json")}
        if wanted and own.pieces and own.pieces == self.base.pieces:
            own.files |= wanted
            if CONFIG in wanted:
                self.skeleton.notes.add(
                    "assumption", "tokenizer-config-from-base", f"{source} has no {CONFIG}, so the base's still holds"
                )
        elif CONFIG in wanted:
            self.skeleton.notes.add(
                "warning",
                "no-tokenizer-config",
                f"the tokenizer in {source} has no {CONFIG}, so its special tokens are not known",
            )

    def _add_base_templates(self, own: SavedTokenizer) -> None:
        """The base's template files are added unless they would hide a template that training changed."""
        inline, old = own.document(CONFIG).get("chat_template"), self.base.document(CONFIG).get("chat_template")
        if not own.of_kind(FileKind.TEMPLATE) and inline in (None, old):
            own.files |= self.base.of_kind(FileKind.TEMPLATE)

    def _check(self, tokenizer: SavedTokenizer, *, is_trained: bool) -> None:
        notes, rows = self.skeleton.notes, self.skeleton.architecture.vocabulary
        if not tokenizer.of_kind(*_TOKENIZER):
            notes.add(
                "note", "no-tokenizer", "no tokenizer was found, in the checkpoint or the base; --tokenizer adds one"
            )
        elif not self._is_whole(tokenizer):
            notes.add(
                "warning",
                "no-vocabulary",
                "the output's tokenizer has no vocabulary, so it will not work. Pass --tokenizer",
            )
        if not (is_trained or self._is_resized) or not rows or (needed := tokenizer.size) <= rows:
            return
        if not self._is_resized and needed <= self.base.size:  # some bases list tokens that their model lacks
            return
        if was_cut(notes):
            raise ModelError(
                f"The tokenizer has {needed} tokens, but the rows after the base's {rows} were taken for "
                f"Megatron's padding. To keep them, {KEEP_ROWS}."
            )
        unsaved = "" if self._is_resized else " If training used this one, its new rows were frozen and not saved."
        notes.add(
            "warning",
            "tokenizer-too-large",
            f"the tokenizer has {needed} tokens, but the embeddings have {rows} rows.{unsaved} Pass the one that "
            "was trained with as --tokenizer",
        )

    def _warn_of_unused(self) -> None:
        """A tokenizer in a folder of the step that no trainer is known to use may well be the trained one."""
        for folder in self.skeleton.checkpoint.sidecars.others:
            paths = listed(folder, *TOKENIZER_KINDS)
            if any((folder / path).read() != self.base.files.get(path) for path in paths):
                text = f"the tokenizer or chat template in {folder} is not used; --tokenizer takes it"
                self.skeleton.notes.add("warning", "unused-tokenizer", text)
