"""What tests must know about the installed versions of the libraries."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def has(library: str, least: str) -> bool:
    return Version(version(library)) >= Version(least)


IN_FLOAT32 = {"dtype" if has("transformers", "4.56") else "torch_dtype": "float32"}  # for `from_pretrained`


def needs(library: str, least: str, reason: str) -> pytest.MarkDecorator:
    return pytest.mark.skipif(not has(library, least), reason=f"needs {library} {least}: {reason}")
