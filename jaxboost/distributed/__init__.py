"""Rows spread over devices and processes. This is imported only when a `mesh=` is given."""
