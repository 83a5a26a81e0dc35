"""Learning from preferences and rewards, and what a loop of one's own needs for that."""
