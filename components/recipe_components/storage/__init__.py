"""Tensors in files, which are read by position and written as a stream."""
