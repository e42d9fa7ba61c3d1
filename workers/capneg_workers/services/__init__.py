"""The steps that handlers share, and the sweeper, which works in the background."""
