"""Sheets for people to rate, and what their ratings come to."""
