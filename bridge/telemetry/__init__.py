"""Logs, metrics and traces. None of them ever holds a credential, a handle or a payload."""
