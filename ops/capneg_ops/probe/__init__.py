"""Compare what providers claim with what they serve. Start at `prober.Prober`."""
