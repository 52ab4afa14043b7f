"""Samplers behind one small protocol."""
