"""The analyses of the SAN paper. ``plots`` draws what the other modules measure."""
