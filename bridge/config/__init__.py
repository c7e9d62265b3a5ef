"""From options, variables and files to checked settings."""
