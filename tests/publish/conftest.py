"""An S3 server on loopback."""

from tests.storage.conftest import s3

__all__ = ["s3"]
