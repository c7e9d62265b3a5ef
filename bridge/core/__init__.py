"""What outlives an HTTP request: sessions, calls, listeners and tasks."""
