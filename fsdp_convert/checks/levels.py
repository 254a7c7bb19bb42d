"""The verification levels. Each includes the one before."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from fsdp_convert.checkpoint.layouts import read_files
from fsdp_convert.checks.adapters import check_adapter
from fsdp_convert.checks.compare import compare, cross_check
from fsdp_convert.checks.duplicates import check_duplicates
from fsdp_convert.checks.fidelity import measure_update
from fsdp_convert.checks.forward import check_forward, check_logits, check_prompt
from fsdp_convert.checks.output import (
    WrittenModel,
    check_configs,
    check_names,
    check_round_trip,
    read_output,
    read_tensors,
)
from fsdp_convert.checks.running import Runner
from fsdp_convert.checks.sample import BaseSample
from fsdp_convert.checks.settings import check_settings
from fsdp_convert.checks.shards import check_against_base, check_rounded_copies
from fsdp_convert.checks.tokenizer import check_tokenizer, tokenizer_folder
from fsdp_convert.checks.witness import check_witness, find_witness
from fsdp_convert.distributed.group import Group
from fsdp_convert.errors import ModelError, UsageError, VerificationError
from fsdp_convert.libraries.architecture import ModelSpec
from fsdp_convert.libraries.example_input import ExampleInput
from fsdp_convert.messages import cause, counted, some
from fsdp_convert.options import CheckOptions, ConvertOptions, StrPath
from fsdp_convert.plan.plan import Plan
from fsdp_convert.plan.tokenizer import has_tokenizer
from fsdp_convert.reports import Check, Fidelity
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import leaves

# Notes on what the files cannot show, and the live model's output does.
_SETTLED_BY_WITNESS = {
    "adapter-base-assumed",
    "flat-order-assumed",
    "frozen-unchecked",
    "high-loss",
    "no-base-weights",
    "plain-lora-assumed",
}
_TEXT_CHARACTERS = 1 << 16  # of --text, which is far more than the tokens that are run


def report_checksums(skeleton: Skeleton, count: int) -> Check:
    """The engine compares the source's checksums as it reads."""
    if not all(source.has_checksums for source in skeleton.sources):
        return Check("checksums", "not applicable", "this format stores none, so a flipped bit would go unnoticed")
    return Check("checksums", "passed", counted(count, "checksum"))


def verify_output(plan: Plan, folder: Place, verification: "Verification", options: ConvertOptions) -> list[Check]:
    """Judge the files that were written for a plan, at the level that the options ask for."""
    return verification.check_output(folder, options.verify, options.prompt)


class Verification:
    """The checks of one output, and what they measure. `expected` is what the output must hold."""

    def __init__(self, expected: Skeleton, group: Group, options: CheckOptions) -> None:
        self.expected, self.group, self.options = expected, group, options
        self.text = _read_text(path) if (path := getattr(options, "text", None)) else None
        self.sample = BaseSample(expected)
        self.fidelity = Fidelity()
        # The `full` level finds these.
        self.is_rounded = self.is_quantised = False
        self.absent_extras: list[str] = []

    @property
    def runner(self) -> Runner:
        return Runner(self.group, self.options.device, self.expected.notes)

    def check_source(self) -> list[Check]:
        """The checks that need no output, so that they can refuse before the first write."""
        skeleton, skip = self.expected, self.options.skip_check
        needed = leaves([*skeleton.spec.tensors(), *skeleton.trained.spec.tensors()])
        for source in skeleton.sources if "duplicates" not in skip else ():
            own = set(leaves(source.tensors.values()))
            check_duplicates([leaf for leaf in needed if leaf in own], len(source.contents.shard_files), skeleton.notes)
        for source in skeleton.sources if "shards" not in skip else ():
            check_rounded_copies(source.contents, skeleton.notes)
        checks = [*check_settings(skeleton, skip), *check_against_base(self.sample, skip)]
        for leaf in needed:
            leaf.refuses_zeroed_blocks = "zeroed-blocks" not in skip
        check_adapter(skeleton, skip)
        return checks

    def check_output(self, folder: Place, level: str | None, prompt: str | None) -> list[Check]:
        output = read_output(folder, self.expected)
        checks = self._check_fully(output) if level == "full" else [check_names(output)]
        checks += self._check_running(output, level, prompt)
        # These come last, since their samples lie all over files that may still be growing.
        if level != "full" or output.quantised:
            check_round_trip(output, self.expected)
        update = measure_update(self.expected, output, self.sample)
        self.fidelity = replace(self.fidelity, update_kept=update.update_kept, margin=update.margin)
        return checks

    def _check_running(self, output: WrittenModel, level: str | None, prompt: str | None) -> list[Check]:
        """Without a level, a model is run. An adapter is run only if asked or for a witness, as that needs its base."""
        expected, folder = self.expected, output.folder
        if level == "tensors":
            return []
        tokenizer_checks, pad = check_tokenizer(folder, output.spec.architecture, expected)
        if (example := self._example_inputs(folder)) is None:
            why = f"no input is known for {expected.architecture.class_name or 'tensors without a model'}"
            return [*tokenizer_checks, Check("forward", "not applicable", why)]
        witness = find_witness(expected)
        if not (level or prompt or self.text or witness) and expected.adapter:
            return tokenizer_checks
        if obstacle := _why_weights_are_unknown(expected):
            return [*tokenizer_checks, Check("forward", "not applicable", obstacle)]
        written, runner = output.spec, self.runner
        expected.base.fetch(written.tensors())
        checks = runner.check("forward", partial(check_forward, written, example, expected, pad)) + tokenizer_checks
        if level == "full":
            checks += self._check_logits(written, example)
        if witness:
            checks += runner.check("witness", partial(check_witness, witness, written, expected))
            if any(check.name == "witness" and check.status == "passed" for check in checks):
                expected.notes[:] = [note for note in expected.notes if note.code not in _SETTLED_BY_WITNESS]
        if prompt:
            with tokenizer_folder(folder if has_tokenizer(folder) else expected.base.folder) as path:
                checks += runner.check("prompt", partial(check_prompt, written, prompt, str(path)))
        return checks

    def _example_inputs(self, folder: Place) -> ExampleInput | None:
        source = folder if (folder / "tokenizer.json").is_file() else self.expected.base.folder
        example = self.expected.architecture.example_inputs(source / "tokenizer.json", self.text)
        if self.text and not (example and example.text_tokens):
            self.expected.notes.add(
                "warning",
                "text-unused",
                "--text is not used: that takes a model that reads text, a tokenizer.json that fits it, and at least "
                "two tokens",
            )
        return example

    def _check_logits(self, written: ModelSpec, example: ExampleInput) -> list[Check]:
        expected, trained = self.expected, self.expected.trained
        if obstacle := _why_weights_are_unknown(trained):
            return [Check("logits", "not applicable", obstacle)]
        exact = expected.spec
        unrounded: ModelSpec | None = None
        if self.is_rounded:
            weights = written.weights if expected.adapter else exact.weights
            unrounded = replace(written, weights=weights, adapter_tensors=exact.adapter_tensors)

        def check(runner: Runner) -> list[Check]:
            result, self.fidelity = check_logits(written, unrounded, trained.spec, example, runner)
            return [result]

        return self.runner.check("logits", check)

    def _check_fully(self, output: WrittenModel) -> list[Check]:
        compared = self._compare(output)  # first, since it names faults most exactly
        names = check_names(output)
        check_configs(output.spec, self.expected.spec, self.expected.notes)
        if (adapter := self.expected.adapter) and adapter.changed:
            raise VerificationError(
                f"{output.folder} on {self.expected.base.name} is not the trained model: the checkpoint's frozen "
                f"weights differ from that base's ({some(adapter.changed, 2)}). Keep the checkpoint. Pass the model "
                "that the adapter was trained on as --base, or convert with --merge."
            )
        return [names, *compared]

    def _compare(self, output: WrittenModel) -> list[Check]:
        expected = self.expected
        own: set[Lazy] = {tensor for source in expected.sources for tensor in source.tensors.values()}
        if expected.adapter:
            comparison = compare(output.spec.adapter_tensors, expected.adapter.tensors, self.group)
        else:
            written, wanted, base = output.comparable(expected)
            unmerged = expected.unmerged.weights if expected.unmerged else None
            expected.base.fetch(expected.weights.values())
            comparison = compare(written, wanted, self.group, base, unmerged)
        self.is_rounded, self.is_quantised = comparison.rounded_to is not None, bool(output.quantised)
        checks = [comparison.require_equal(str(output.folder), str(expected.checkpoint.place))]
        if comparison.equals_base:
            expected.notes.add(
                "warning",
                "equals-base",
                "the output equals the base: nothing was trained, or rounding to nearest removed the whole update",
            )
        self._compare_others(output.folder, own)
        stored = [leaf for leaf in leaves(expected.trained.spec.tensors()) if leaf in own]
        return [*checks, cross_check(stored, self.group)]

    def _compare_others(self, folder: Place, own: set[Lazy]) -> None:
        """Trained tensors that the class does not load. Other tools leave them out, which is a loss but no fault."""
        expected, self.absent_extras = self.expected, []
        files = expected.extras.files.items()
        pairs = [(read_files([folder / path]).tensors if (folder / path).is_file() else {}, t) for path, t in files]
        if passthrough := {
            name: tensor for name, tensor in expected.passthrough.items() if own.intersection(tensor.nodes())
        }:
            pairs.append((read_tensors(folder, expected.architecture), passthrough))
        for written, wanted in pairs:
            held = {name: tensor for name, tensor in wanted.items() if name in written}
            compare(written, held, self.group).require_equal(str(folder), str(expected.checkpoint.place))
            self.absent_extras += [name for name in wanted if name not in held]


def _read_text(path: StrPath) -> str:
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(_TEXT_CHARACTERS)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"--text {path} cannot be read ({cause(error)}). Pass a text file in UTF-8.") from error
    if not text.strip():
        raise UsageError(f"--text {path} is empty. Pass a file with some text like the model's training data.")
    return text


def _why_weights_are_unknown(skeleton: Skeleton) -> str | None:
    """Why an adapter's frozen weights cannot be streamed from any file, if they cannot."""
    try:
        skeleton.require_frozen_weights("a forward pass")
    except ModelError as error:
        return str(error)
    changes_base = skeleton.adapter is not None and skeleton.adapter.needs_initialiser
    return "the adapter's initialiser must first change the base, in memory" if changes_base else None
