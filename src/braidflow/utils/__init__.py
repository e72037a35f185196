"""Data loading and other utilities."""
