"""The command line, with the checks put off until the writer has finished."""

from fsdp_convert.cli import main
from fsdp_convert.options import ConvertOptions

if __name__ == "__main__":
    assert ConvertOptions().verifies_in_one_pass
    ConvertOptions.verifies_in_one_pass = False
    main()
