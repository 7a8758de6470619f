"""The pool: a server, the workers that lend it their machines, and its client."""
