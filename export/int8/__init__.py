"""What keeps int8 accurate: even channels, ranges that ignore rare peaks, and biases that undo rounding."""
