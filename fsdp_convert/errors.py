"""The errors that users see. Each message names the file or tensor, the cause and the next step."""


class ConversionError(Exception):
    """Any refusal or failure. The input is untouched, and no partial output is left."""


class UsageError(ConversionError):
    """The options are invalid, or contradict each other."""


class CheckpointError(ConversionError):
    """The checkpoint is absent, incomplete, damaged, unsafe or of a foreign kind."""


class ModelError(ConversionError):
    """The base cannot be read, or the checkpoint's tensors do not make a model or adapter with it."""


class MissingOption(ModelError):
    """No file tells something that the result depends on. On a terminal, the command line asks for it."""

    def __init__(self, problem: str, remedy: str, option: str, question: str) -> None:
        super().__init__(problem, remedy, option, question)
        self.problem, self.remedy, self.question = problem, remedy, question
        self.option = option  # as Python spells it, such as `lora_alpha`

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}"


class OutputError(ConversionError):
    """The destination cannot be written, or must not be replaced."""


class VerificationError(ConversionError):
    """The output failed a check, or strict mode met a warning."""


class HubError(ConversionError):
    """The Hugging Face Hub refused a request, or could not be reached."""
