"""The schedules, which decide what rows the learner sees and when."""
