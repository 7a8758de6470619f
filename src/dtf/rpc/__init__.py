"""Small messages between dtf's processes: framing, authenticated listeners and the control plane. Never loads torch."""
