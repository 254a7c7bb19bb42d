"""An output, and what it was made from, to findings."""
