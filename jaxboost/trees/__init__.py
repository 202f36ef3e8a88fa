"""The split finder and the growth of one tree."""
