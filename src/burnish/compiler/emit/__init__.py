"""The tile IR, and the way from it to Triton source."""
