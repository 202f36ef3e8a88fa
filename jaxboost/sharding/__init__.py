"""Rows spread over devices and processes. Without a mesh, every part here is the case of one shard."""
