"""What an optimized model needs while it runs. Copied into every package, so it imports only torch and triton."""
