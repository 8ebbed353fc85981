"""Edits to a request, and scans that try one edit in many places."""
