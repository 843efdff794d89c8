"""A web crawler. Run `python -m examples.crawler`; docs/pools.md explains it."""
