"""The pool's server. It stores and schedules, and never runs or unpickles what it is sent."""
