"""Typer commands and Rich views: the only code that prints."""
