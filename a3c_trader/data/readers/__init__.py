"""Parsers of users' price files and reference tables."""
