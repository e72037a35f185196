"""The compiler: a tracer, an IR, its passes, and the plans that run the result."""
