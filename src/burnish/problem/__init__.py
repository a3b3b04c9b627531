"""The task, its accuracy contract and its candidates."""
