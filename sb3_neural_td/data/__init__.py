"""Transitions, where they come from, and how they become network inputs."""
