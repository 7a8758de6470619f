"""How a job's machines find each other and are numbered."""
