"""The Python side of a trace: its arguments, the state that it reads and changes, and its results."""
