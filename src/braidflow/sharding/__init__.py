"""Shard bounds, SBP signatures and boxing plans: pure functions of metadata, which give every rank the same answer."""
