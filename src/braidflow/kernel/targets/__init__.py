"""What kernel IR is lowered to."""
