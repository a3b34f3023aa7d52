"""Running a policy: the one adapter, recording and collecting steps, and normalisers."""
