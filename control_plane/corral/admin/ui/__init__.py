"""The admin UI: server-rendered pages, updated live by server-sent events."""
