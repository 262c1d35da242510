"""The consume loop, its policies, and a source for each delivery model."""
