"""Which factors a run reports, how they are found, and their truth for real pictures."""
