"""The Judge protocol and its back ends."""
