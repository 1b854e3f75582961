"""The engine and its parts. Import the public names from `kvflow`."""
