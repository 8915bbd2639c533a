"""Finding and masking secrets and contact details."""
