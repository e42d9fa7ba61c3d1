"""Read the audit as a whole: select, export, verify, replay, and try a policy on it."""
