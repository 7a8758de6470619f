"""The pool's client: submitting jobs, following them, fetching their files, and managing rooms and tokens."""
