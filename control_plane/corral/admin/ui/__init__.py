"""The admin UI: pages rendered on the server, and sent again as they change."""
