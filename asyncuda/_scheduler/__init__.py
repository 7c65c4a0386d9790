"""Hands operations to the engine, and their results to those who await them."""
