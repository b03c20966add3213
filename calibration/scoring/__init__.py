"""Risk and width on held-out rows."""
