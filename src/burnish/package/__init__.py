"""Writing a result as a package that needs only torch and triton."""
