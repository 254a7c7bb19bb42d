"""Trainers' own names and tensor layouts, turned into those of a saved model."""
