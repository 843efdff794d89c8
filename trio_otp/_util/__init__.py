"""Building blocks that know nothing of processes."""
