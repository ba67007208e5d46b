"""The HTTP server. `app.py` lists the routes, and each protocol translates to and from `chat/` and the engine."""
