"""A websocket chat. Run `python -m examples.chat`; docs/applications.md describes its design."""
