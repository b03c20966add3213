"""The training stages, and the resumable loop that they share."""
