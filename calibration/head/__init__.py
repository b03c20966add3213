"""The head that every encoder learnt from labels ends in."""
