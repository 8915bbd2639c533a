"""Sentences, words, languages and spellings in plain text."""
