"""`policy suggest`: the tightest policy that still passes the recorded calls."""
