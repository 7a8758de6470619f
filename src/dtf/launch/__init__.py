"""Starting ranks and watching them. Never loads torch."""
