"""Workers, checks and timing. Only the judge makes a verdict."""
