"""What model libraries know about their models. Nothing else in the package imports one."""
