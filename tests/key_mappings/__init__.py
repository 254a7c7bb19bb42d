"""Trainers' own names, and users' tables of names."""
