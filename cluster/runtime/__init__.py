"""Ray itself: connecting to it, embedding one, and placing ranks on it."""
