"""From spaces and the arrays that users hold to network inputs."""
