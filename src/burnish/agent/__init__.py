"""Language models and coding agents as writers of kernels. Neither ever makes a verdict."""
