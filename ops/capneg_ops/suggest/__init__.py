"""The tightest policy that still passes the recorded calls."""
