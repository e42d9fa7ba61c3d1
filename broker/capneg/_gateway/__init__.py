"""Enforce grants in front of servers and agents that know nothing of them."""
