"""Skipping a test on a version of a library that cannot do its own part."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def needs(library: str, least: str, reason: str) -> pytest.MarkDecorator:
    return pytest.mark.skipif(Version(version(library)) < Version(least), reason=f"needs {library} {least}: {reason}")
