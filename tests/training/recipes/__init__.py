"""Training scripts, a module for each kind of writer. To add a case, add a row to a module's `RECIPES`."""
