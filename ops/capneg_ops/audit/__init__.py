"""Read the audit as a whole: select, export, verify and replay it, and set its retention."""
