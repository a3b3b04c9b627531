"""The index IR, in which every tensor is an expression of its indices."""
