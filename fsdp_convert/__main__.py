"""`python -m fsdp_convert`, which is also what torchrun starts."""

from fsdp_convert.cli import main

if __name__ == "__main__":
    main()
