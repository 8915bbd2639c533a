"""Turning speech, video and images into what a judge can be given."""
