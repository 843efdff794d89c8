"""A job runner on SQLite. Run `python -m examples.jobs`; docs/applications.md explains it."""
