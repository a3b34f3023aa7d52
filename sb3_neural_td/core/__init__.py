"""The learner. Nothing here knows of SB3 or Gymnasium."""
