"""Policies, the callback, and thin subclasses of SB3's algorithms."""
