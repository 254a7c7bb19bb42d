"""The report on the source's checksums, which the engine compares as it reads."""

from collections import Counter

from fsdp_convert.messages import counted
from fsdp_convert.reports import Check


def report_checksums(chunks: Counter[str], has_checksums: bool) -> Check:
    if not has_checksums:
        return Check("checksums", "not applicable", "this format stores none, so a flipped bit would go unnoticed")
    return Check("checksums", "passed", counted(chunks["checksummed"], "checksum"))
