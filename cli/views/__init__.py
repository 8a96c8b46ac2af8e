"""Results and progress as lines of text."""
