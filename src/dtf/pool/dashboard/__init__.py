"""The pages in a browser, and what a pool's server and `dtf dashboard` both answer them with."""
