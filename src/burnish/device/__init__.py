"""Hardware facts, measured ceilings, and compiling without running."""
