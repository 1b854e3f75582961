"""What the integrations share. Nothing here knows an engine's classes."""
