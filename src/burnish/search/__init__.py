"""Finding the fastest right candidate, for one problem or for many."""
