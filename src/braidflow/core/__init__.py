"""Types and rules that every layer shares. Nothing here holds data or runs a kernel."""
