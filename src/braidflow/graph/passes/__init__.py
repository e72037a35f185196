"""The passes. Each is a pure function from one computation to another that gives the same results."""
