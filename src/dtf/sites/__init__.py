"""Sites as data: the profiles that ship with dtf, and the user's own settings. Never loads torch."""
