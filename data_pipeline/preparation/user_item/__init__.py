"""Logs of who chose what: from events to users' histories, held-out items and the items' candidate edges."""
