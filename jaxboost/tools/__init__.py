"""What is built on top of `fit`. Nothing else in the package imports it."""
