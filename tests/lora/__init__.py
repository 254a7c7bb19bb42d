"""Adapters: recovering them from shards, and merging them."""
