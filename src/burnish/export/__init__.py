"""Results, written for the homes that the field keeps them in."""
