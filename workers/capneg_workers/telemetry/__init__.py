"""Metrics, traces and logs. No decision depends on them."""
