"""The dashboard's pages, and a server that shows a folder of runs in them. The pool's server mounts the same pages."""
