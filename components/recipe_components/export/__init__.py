"""Turns a model into the files that other libraries load."""
