"""Models of each library, and modules of no library."""
