"""PEFT's adapters, around a model of any library."""
